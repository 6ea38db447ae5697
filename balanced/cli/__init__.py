"""The `balanced` command."""

import importlib
import sys
from collections.abc import Sequence

from balanced.utils.errors import RunError, SettingError

COMMANDS = {
    "train": "train a model; with -m, run a sweep",
    "eval": "a run's best weights on data.test, or else data.val",
    "predict": "a line of JSON for each of those samples",
    "compare": "a table and a report over runs or sweeps",
    "check": "does the model get the one-device gradient under this strategy?",
    "plan": "predicted memory per device, the best split and the largest batch",
    "doctor": "devices, versions, and timed, value-checked copies and all-reduce",
}
_COMPLETION = {"-sc", "--shell-completion"}


def _usage() -> str:
    lines = [f"  {name:9}{job}" for name, job in COMMANDS.items()]
    ending = 'Each command takes --help. For tab completion: eval "$(balanced -sc install=bash)"'
    return "\n".join(["usage: balanced COMMAND [arguments]", "", *lines, "", ending])


def _run(name: str, arguments: Sequence[str]) -> int:
    if _COMPLETION & {name, *arguments}:
        from balanced.cli.completion import complete

        return complete(arguments, COMMANDS, name if name in COMMANDS else None)
    status: int = importlib.import_module(f"balanced.cli.{name}").main(arguments)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments` name, and return its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    if name in ("-h", "--help"):
        print(_usage())
        return 0
    if name not in (*COMMANDS, *_COMPLETION):
        print(f"Error: {name!r} is not a command.\n{_usage()}" if name else _usage(), file=sys.stderr)
        return 2
    try:
        return _run(name, rest)
    except (SettingError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
