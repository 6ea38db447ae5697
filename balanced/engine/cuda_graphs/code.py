"""The Python functions that a pass has run, and the names by which they can reach state."""

import dis
import importlib.util
import re
import sys
import traceback
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    "torch",
    "numpy",
    "hydra",
    "balanced",
}  # Hydra wraps a task function
_ANY_ATTRIBUTE = frozenset({"vars", "__dict__", "attrgetter", "asdict", "astuple"})
_CONSTANT_GETATTR = re.compile(
    r"getattr (self|LOAD_\w+) (LOAD_ATTR )*LOAD_CONST (LOAD_(?!ATTR|METHOD)\w+ )?(PRE)?CALL\b"
)
_GETATTR_OF_SELF = re.compile(r"getattr self (?!LOAD_ATTR|LOAD_METHOD|BINARY_SUBSCR|LOAD_\w+ BINARY_SUBSCR)")
ANY_CLASS = "object"
_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_GLOBAL_OPS = "LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"
_INSTALLED = "site-packages", "dist-packages"


def is_library(module: Any) -> bool:
    """Whether this module is Python's, ours, or of a package that we build on. Its globals are not followed."""
    return module in _LIBRARIES or str(module).partition(".")[0] in _LIBRARIES


def is_installed(filename: Any) -> bool:
    """Whether the file is an installed package's, and so not the user's own."""
    return any(folder in str(filename) for folder in _INSTALLED)


class Code(NamedTuple):
    """What one function can reach."""

    code: CodeType
    attributes: frozenset[str]  # its string constants too, for `getattr`
    globals: frozenset[str]
    imports: tuple[str, ...]
    namespace: dict[str, Any]
    library: bool
    any_attribute_of: str | None  # a class of whose objects it may reach attributes by a computed name


Codes = dict[tuple[int, int], Code]  # by the ids of code and globals: equal code may be in different modules


def read_code(frame: FrameType) -> Code:
    """The `Code` of a frame's function."""
    code, namespace = frame.f_code, frame.f_globals
    module = str(namespace.get("__name__"))
    attributes = frozenset((*code.co_names, *_strings(code.co_consts)))
    library = is_library(module)
    if library and not module.startswith("torch.nn.modules."):  # those hold the hooks of all modules
        return Code(code, attributes, frozenset(), (), namespace, True, None)
    names, imports = _globals_and_imports(code, namespace.get("__package__"))
    own = not (library or is_installed(code.co_filename))
    if own and "modules" in code.co_names:  # as in `sys.modules["__main__"]`
        imports += tuple(each for each in code.co_consts if isinstance(each, str))
    if own and names & _ANY_GLOBAL:
        names = frozenset(namespace)
    return Code(code, attributes, names, imports, namespace, library, _computed_names(code) if own else None)


def _computed_names(code: CodeType) -> str | None:
    """The class on whose objects it may compute an attribute's name, `ANY_CLASS`, or None if all are constants."""
    ops = [op for op in dis.get_instructions(code) if op.opname != "PUSH_NULL"]
    words = [op.argval if op.argval in ("getattr", "self") and op.opname != "LOAD_CONST" else op.opname for op in ops]
    computed = _CONSTANT_GETATTR.sub("", " ".join(words))
    owner = getattr(code, "co_qualname", "").split(".")[-2:-1]
    if _ANY_ATTRIBUTE & set(code.co_names) or "getattr" in _GETATTR_OF_SELF.sub("", computed):
        return ANY_CLASS
    if "getattr" not in computed:
        return None
    return owner[0] if owner and owner[0].isidentifier() else ANY_CLASS


def _strings(constants: Any) -> list[str]:
    nested = (each for constant in constants if isinstance(constant, tuple | frozenset) for each in constant)
    return [each for each in (*constants, *nested) if isinstance(each, str) and each.isidentifier()]


@lru_cache(4096)
def _globals_and_imports(code: CodeType, package: str | None) -> tuple[frozenset[str], tuple[str, ...]]:
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    imports = []
    for level, op in zip(ops, ops[2:], strict=False):
        if op.opname == "IMPORT_NAME":
            with suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level.argval + op.argval, package)
                imports += [name, name.partition(".")[0]]
    return frozenset(op.argval for op in ops if op.opname in _GLOBAL_OPS), tuple(imports)


def place(filename: str, line: int | None) -> str:
    """`file:line`, short if the file is installed or in the working directory."""
    for folder in _INSTALLED:
        filename = filename.rpartition(f"/{folder}/")[2]
    with suppress(ValueError, OSError):
        filename = str(Path(filename).relative_to(Path.cwd()))
    return f"{filename}:{line}"


def users_frame(frame: FrameType, outermost: FrameType | None = None) -> FrameType:
    """The nearest frame that is not a library's, up to `outermost`. Failing that, `frame`."""
    at: FrameType | None = frame
    while at is not None and at is not outermost:
        if not is_library(at.f_globals.get("__name__")):
            return at
        at = at.f_back
    return frame


def raised_at(error: BaseException) -> str | None:
    """The last line outside the libraries in an error's traceback."""
    lines = [
        (f, line) for f, line in traceback.walk_tb(error.__traceback__) if not is_library(f.f_globals.get("__name__"))
    ]
    return place(lines[-1][0].f_code.co_filename, lines[-1][1]) if lines else None


def line_naming(codes: Codes, name: str) -> str | None:
    """Where the user's code assigns to `name` or, failing that, last reads it."""
    found = None
    for code in (each.code for each in codes.values() if not (each.library or each.code.co_filename == "<string>")):
        for op in dis.get_instructions(code) if name in (*code.co_names, *code.co_freevars) else ():
            if op.argval == name and op.positions and op.positions.lineno:
                found = place(code.co_filename, op.positions.lineno)
                if op.opname.startswith("STORE_"):
                    return found
    return found
