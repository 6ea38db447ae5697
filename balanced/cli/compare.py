"""`balanced compare`: a table and a report over runs or sweeps. It never imports torch, which is slow to load."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from balanced.report.publish import REPORT, publish
from balanced.report.runs import find_runs, read_runs
from balanced.utils.errors import SettingError


def _runs_in(folder: Path) -> list[Path]:
    way_out = "give the folder of a run or a sweep, or one above them, such as outputs."
    if not folder.is_dir():
        raise SettingError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}: {way_out}")
    if not (found := find_runs(folder)):
        raise SettingError(f"{folder} holds no runs: {way_out}")
    return found


def main(arguments: Sequence[str]) -> int:
    """Run `balanced compare`."""
    about = "Print a table of runs, and write it as an HTML report with a CSV and a JSON file beside it."
    parser = argparse.ArgumentParser("balanced compare", description=about, allow_abbrev=False)
    parser.add_argument("folders", metavar="DIR", nargs="+", type=Path, help="a run, a sweep, or any folder above them")
    parser.add_argument(
        "--out", metavar="FILE.html", type=Path, help=f"default: {REPORT} in DIR, or here if there are several"
    )
    given = parser.parse_intermixed_args(arguments)
    folders: list[Path] = given.folders
    out: Path = given.out or (folders[0] if len(folders) == 1 else Path()) / REPORT
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise SettingError(
            f"--out {out} is not an HTML file: give a name such as {REPORT}. The CSV and JSON go beside it."
        )
    runs = read_runs(run for folder in folders for run in _runs_in(folder))
    publish(runs, out, folders[0].resolve().name if len(folders) == 1 else "Comparison")
    return 0
