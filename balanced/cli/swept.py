"""The settings that a sweep varies. Hydra tells a job its overrides, but not which of them differ in other jobs."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

_KEYS = "callbacks.balanced_report.swept"  # under `hydra`, where our own callback's node takes any key
_IN_RUN_LABEL = "parallel", "parallel.strategy", "parallel.split", "parallel.gpu0_bsz"
_WORD, _SUFFIX_BYTES = 24, 120  # with the job's number and `run_label`, well within a file name's 255 bytes


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def as_typed(node: Any) -> Any:
    """A node's contents, unresolved: an override may refer to a key that only the jobs have."""
    return OmegaConf.to_container(node, resolve=False)


def announce_swept(config: DictConfig) -> None:
    """As a sweep starts, list its swept keys in an override, which every launcher hands to each job."""
    hydra = config.hydra
    with suppress(HydraException):  # the sweeper will report it
        params = as_typed(hydra.sweeper).get("params") or {}
        lines = [*(f"{key}={value}" for key, value in params.items()), *as_typed(hydra.overrides.task)]
        last = dict(zip(map(_key, lines), OverridesParser.create().parse_overrides(lines), strict=True))
        keys = [key for key, override in last.items() if override.is_sweep_override() and key != "resume"]
        hydra.overrides.hydra.append(f"++hydra.{_KEYS}={keys}")


def swept_settings(hydra: Any, overrides: Iterable[str]) -> dict[str, str]:
    """A job's value for each swept key, as it was typed. Empty outside a sweep."""
    typed = {_key(override): override.partition("=")[2].strip("'\"") for override in overrides}
    return {key: typed[key] for key in OmegaConf.select(hydra, _KEYS, default=()) if key in typed}


def _word(text: str) -> str:
    """`text` as part of a file name. A long one keeps its end, where paths and class names differ."""
    if re.fullmatch(r"-?\d+\.\d{7,}(e[+-]?\d+)?", text):  # as a sweeper draws them
        text = f"{float(text):g}"
    word = "-".join(re.findall(r"[\w.-]+", text.replace("e+", "e"))).rstrip(".")
    return word if len(word) <= _WORD else f"..{word[2 - _WORD :]}"


def name_suffix(swept: Mapping[str, str]) -> str:
    """Such as `_lr-0.01_seed-1`. A setting that does not fit is left out whole, as half a number would mislead."""
    short = {key: key.rpartition(".")[2] for key in swept}
    suffix = ""
    for key, value in swept.items():
        name = short[key] if list(short.values()).count(short[key]) == 1 else key
        if len((longer := f"{suffix}_{_word(name)}-{_word(value)}").encode()) <= _SUFFIX_BYTES:
            suffix = longer
    return suffix


def resolve_suffix(*named: str, _root_: DictConfig) -> str:
    """The resolver that ends a job's folder name. `named` are keys that the name shows already."""
    swept = swept_settings(_root_.hydra, as_typed(_root_.hydra.overrides.task))
    return name_suffix({key: value for key, value in swept.items() if key not in (*_IN_RUN_LABEL, *named)})
