"""Hydra's `instantiate`, with errors that name the setting."""

import logging
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from balanced.training.config import Node
from balanced.utils.errors import SettingError

log = logging.getLogger("balanced")


def explained(setting: str, node: Node, make: Callable[[], Any]) -> Any:
    """What `make` returns, or a SettingError of one line. The traceback goes to the log."""
    try:
        return make()
    except (InstantiationException, TypeError, ValueError) as error:
        log.debug("Building %s failed", setting, exc_info=True)
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).split("\nfull_key")[0].split()).rstrip(".")
        plain = isinstance(cause, ValueError | TypeError | ImportError | OSError)
        kind = "" if plain else f"{type(cause).__name__} "
        raise SettingError(f"{setting} ({node['_target_']}) cannot be built: {kind}{reason}.") from None


def build(setting: str, node: Node, **extra: Any) -> Any:
    """The object that a setting's `_target_` names."""
    if not isinstance(node, dict) or "_target_" not in node:
        raise SettingError(f"{setting}={node!r} has no _target_: name a class or a function, as in _target_: mine.Net.")
    return explained(setting, node, lambda: instantiate({"_convert_": "all", **node, **extra}))
