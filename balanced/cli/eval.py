"""`balanced eval`: a run's best weights on its test set."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from balanced.cli.stored_model import describe, run_on_stored
from balanced.report.figures import short
from balanced.report.terminal import encodable
from balanced.training.inference import evaluate
from balanced.utils.run_folder import write_text

RESULT = "eval.json"


def main(arguments: Sequence[str]) -> int:
    """Run `balanced eval`."""
    about = f"Evaluate a run's best weights on data.test, or else on data.val, and write {RESULT} in its folder."
    parser = argparse.ArgumentParser("balanced eval", "%(prog)s RUN_FOLDER [overrides]", about, allow_abbrev=False)
    parser.add_argument("folder", metavar="RUN_FOLDER", type=Path)
    options, overrides = parser.parse_known_args(arguments)
    if result := run_on_stored(evaluate, folder := options.folder.expanduser(), overrides):
        metrics = result["metrics"]
        width = max(map(len, metrics), default=0)
        lines = [
            f"  {name:{width}}  {'undefined' if value is None else short(value)}" for name, value in metrics.items()
        ]
        print(encodable("\n".join([f"{describe(result)}:", *lines]), sys.stdout))  # first, in case that the write fails
        write_text(folder / RESULT, json.dumps(result, indent=2) + "\n")
        print(encodable(f"Wrote {folder / RESULT}", sys.stdout))
    return 0
