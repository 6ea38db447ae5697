"""The settings that a run's folder holds, read back as they were when the run began."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from balanced.utils.errors import SettingError
from balanced.utils.run_folder import CONFIG, HYDRA

UNRESOLVED, OVERRIDES, HYDRA_CONFIG = f"{HYDRA}/config.yaml", f"{HYDRA}/overrides.yaml", f"{HYDRA}/hydra.yaml"
_RESOLVER_CALL = re.compile(r"\$\{[\w.]+:(?:[^{}]|\{[^{}]*\})*\}")


@dataclass(frozen=True)
class StoredRun:
    """What a resume needs of a run's folder, besides the checkpoint."""

    settings: dict[str, Any]  # with references between keys, so that an override reaches every key that uses it
    overrides: list[str]
    hydra: dict[str, Any]  # Hydra's own settings; empty if only config.yaml was kept
    cwd: Path  # the folder from which the run's modules and relative paths are found
    config_dirs: list[str]


def read_stored(folder: Path) -> StoredRun | None:
    """The settings in a run's folder. None if only the checkpoints were kept: the command line must then give them."""
    if not (folder / CONFIG).is_file():
        return None
    try:
        values = _load(folder / CONFIG, dict) | {"resume": None}
        if not all(isinstance(values.get(key), dict) for key in ("parallel", "trainer", "model", "data")):
            raise TypeError
    except (OSError, ValueError, TypeError, yaml.YAMLError, OmegaConfBaseException):
        raise SettingError(
            f"resume={folder}: {folder / CONFIG} cannot be read. "
            "Mend it, or remove it and give the run's settings on the command line."
        ) from None
    try:
        written, overrides = _load(folder / UNRESOLVED, dict), list(map(str, _load(folder / OVERRIDES, list)))
        hydra = _load(folder / HYDRA_CONFIG, dict).get("hydra", {})
        runtime = hydra.get("runtime", {})
        began = Path(runtime.get("cwd", Path.cwd()))
        cwd = _project_root(began, Path(runtime.get("output_dir", folder)), folder.resolve(), values)
        sources = [s for s in runtime.get("config_sources", []) if re.match("command|hydra.search", s["provider"])]
        dirs = [began / source["path"] for source in sources]
    except (OSError, ValueError, TypeError, AttributeError, KeyError, yaml.YAMLError, OmegaConfBaseException):
        raise SettingError(
            f"resume={folder}: the settings in {folder / HYDRA} cannot be read. "
            f"Remove that folder to go on with those in {CONFIG}."
        ) from None
    if values != written | {"resume": None}:  # they are equal, and unresolved, until the run has built its parts
        resolved: Any = OmegaConf.create(_escaped(values))
        _restore_references(resolved, values, written)
        values = OmegaConf.to_container(resolved)
    dirs = [cwd / path.relative_to(began) if path.is_relative_to(began) else path for path in dirs]
    return StoredRun(values, overrides, hydra, cwd, [path.as_posix() for path in dirs if path.is_dir()])


def _load(path: Path, kind: type) -> Any:
    content = OmegaConf.to_container(OmegaConf.load(path)) if path.exists() else kind()
    if not isinstance(content, kind):
        raise TypeError
    return content


def entries(node: Any) -> dict[Any, Any]:
    """The children of a dict or a list, by key or index."""
    return node if isinstance(node, dict) else dict(enumerate(node)) if isinstance(node, list) else {}


def _escaped(value: Any) -> Any:
    """A resolved value in which OmegaConf finds no interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _restore_references(node: Any, values: Any, written: Any) -> None:
    """Put back each interpolation that still gives the stored value. One that reads a changed variable does not."""
    for key, form in entries(written).items():
        if key not in entries(values):
            continue
        if isinstance(form, str) and "${" in form:
            if not (_gives(node, key, form, values[key]) or _freeze_resolvers(node, key, form, values[key])):
                node[key] = _escaped(values[key])
        elif entries(values[key]):
            _restore_references(node[key], values[key], form)


def _evaluate(node: Any, key: Any, form: str) -> Any:
    node[key] = form
    return OmegaConf.to_container(node[key], resolve=True) if OmegaConf.is_config(node[key]) else node[key]


def _gives(node: Any, key: Any, form: str, value: Any) -> bool:
    with suppress(OmegaConfBaseException):
        return bool(_evaluate(node, key, form) == value)
    return False


def _freeze_resolvers(node: Any, key: Any, form: str, value: Any) -> bool:
    """Turn `${oc.env:ROOT}/${.name}` into `/mnt/${.name}`, so that an override of `name` still counts."""
    with suppress(OmegaConfBaseException):
        between = _RESOLVER_CALL.split(form)
        pattern = "(.*)".join(re.escape(str(_evaluate(node, key, text))) for text in between)
        if isinstance(value, str) and (match := re.fullmatch(pattern, value)):
            frozen = "".join(text + _escaped(was) for text, was in zip(between, [*match.groups(), ""], strict=True))
            return _gives(node, key, frozen, value)
    return False


def _project_root(began: Path, written_to: Path, folder: Path, values: dict[str, Any]) -> Path:
    """Where the run began, unless the project has been moved or copied with the run's folder inside it."""
    depth = len(written_to.relative_to(began).parts) if written_to.is_relative_to(began) else 0
    if 0 < depth < len(folder.parts):
        moved, used = folder.parents[depth - 1], _first_names(values)
        needed, found = ({path.name.partition(".")[0] for path in root.glob("*")} & used for root in (began, moved))
        if found and needed <= found and (needed or not began.is_dir()):
            return moved
    return began if began.is_dir() else Path.cwd()


def _first_names(node: Any) -> set[str]:
    """Of each value, what would be its top folder or module: `mine` for mine.Net, `texts` for texts/a.txt."""
    if isinstance(node, str):
        return {re.split(r"[./\\]", node.removeprefix("./"))[0]} - {""}
    return {name for child in entries(node).values() for name in _first_names(child)}
