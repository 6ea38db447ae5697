"""Tab completion. The shell scripts and the settings' completions are Hydra's, which knows nothing of commands.

It runs at each Tab, so it never imports torch.
"""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stderr, suppress
from io import StringIO

import hydra
from hydra.core.utils import env_override

from balanced.utils.errors import SettingError

_TAKE_OVERRIDES = "train", "check", "plan"
_AFTER_A_FOLDER = "eval", "predict"
_CONFIG_OPTIONS = "--config-dir", "-cd", "--config-name", "-cn"


def _ask_hydra(request: str, options: Sequence[str] = ()) -> None:
    before, sys.argv = sys.argv, [sys.argv[0], *options, "--shell-completion", request]
    try:
        hydra.main(config_path="pkg://balanced.conf", config_name="config", version_base="1.3")(lambda _: None)()
    finally:
        sys.argv = before


def _complete_override(request: str, earlier: Sequence[str], word: str) -> None:
    """Of the earlier words, only those that choose a config matter, and Hydra would refuse another command's."""
    options = [w for i, w in enumerate(earlier) if w.startswith(_CONFIG_OPTIONS) or earlier[i - 1] in _CONFIG_OPTIONS]
    choices = [w for w in earlier if re.fullmatch(r"\+?\w+=\w+", w)]
    line = " ".join(["balanced", *choices, word])
    # A mistake on the line is for the command to report, not for the prompt.
    with env_override({"COMP_LINE": line}), redirect_stderr(StringIO()), suppress(Exception, SystemExit):
        _ask_hydra(request, [os.path.expanduser(option) for option in options])  # noqa: PTH111


def complete(arguments: Sequence[str], commands: Iterable[str], command: str | None) -> int:
    """Serve `--shell-completion`. `command` is known for train.py, and else is the line's second word."""
    request = next((each for each in arguments if "=" in each), "")
    if not re.fullmatch(r"(install|uninstall|query)=(bash|zsh|fish)", request):
        raise SettingError(f"-sc {request} is not valid: use install=SHELL or uninstall=SHELL, with bash, zsh or fish.")
    if not request.startswith("query"):
        _ask_hydra(request)
        return 0
    line = os.environ.get("COMP_LINE", "")
    *earlier, word = re.split(r"\s+", line[: int(os.environ.get("COMP_POINT") or len(line))].lstrip())
    if command is None and len(earlier) < 2:
        print("\n".join(name for name in commands if name.startswith(word)))
        return 0
    command = command or earlier[1]
    takes_overrides = command in _TAKE_OVERRIDES or (command in _AFTER_A_FOLDER and len(earlier) > 2)
    is_option = word.startswith("-") or any(last in (*_CONFIG_OPTIONS, "--out") for last in earlier[-1:])
    if takes_overrides and not is_option:
        _complete_override(request, earlier, word)
    return 0  # where nothing is offered, the shell completes a file's name
