"""`balanced predict`: what a run's best weights make of each test sample."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from balanced.cli.stored_model import describe, run_on_stored
from balanced.report.terminal import encodable
from balanced.training.inference import predict
from balanced.utils.errors import SettingError


def main(arguments: Sequence[str]) -> int:
    """Run `balanced predict`."""
    about = "Write a line of JSON for each sample of data.test, or else of data.val, from a run's best weights."
    usage = "%(prog)s RUN_FOLDER --out FILE.jsonl [overrides]"
    parser = argparse.ArgumentParser("balanced predict", usage, about, allow_abbrev=False)
    parser.add_argument("folder", metavar="RUN_FOLDER", type=Path)
    parser.add_argument("--out", metavar="FILE.jsonl", type=Path, required=True, help="replaced if it exists")
    options, overrides = parser.parse_known_args(arguments)
    out = options.out.expanduser().resolve()  # the job works in the folder in which the run began
    if out.exists() and not out.is_file():
        raise SettingError(f"--out {options.out} is no regular file: name one, such as predictions.jsonl.")
    if out.exists() and out.suffix != ".jsonl" and out.is_relative_to(options.folder.expanduser().resolve()):
        raise SettingError(f"--out {options.out} would replace a file of the run: name one that ends in .jsonl.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise SettingError(f"--out {options.out} cannot be written: {error.strerror}. Choose another place.") from None
    if result := run_on_stored(partial(predict, out=out), options.folder.expanduser(), overrides):
        print(encodable(f"Wrote {options.out}: {describe(result)}", sys.stdout))
    return 0
