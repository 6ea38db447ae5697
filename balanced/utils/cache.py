"""Work that the training and the validation set have in common, such as parsing the file that holds both."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_results: ContextVar[dict[Any, Any]] = ContextVar("results")


@contextmanager
def sharing() -> Iterator[None]:
    """A block in which `once` remembers its results. Nothing is kept past it, so a later job reads its files anew."""
    token = _results.set({})
    try:
        yield
    finally:
        _results.reset(token)


def once(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, or inside `sharing` the result of an equal call. `arguments` are paths and settings."""
    results = _results.get({})
    key = function, repr(arguments)  # a wrong setting may be a list, which `function` is yet to refuse
    if key not in results:
        results[key] = function(*arguments)
    result: T = results[key]
    return result
