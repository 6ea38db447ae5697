"""The import contracts of `./run lint` find each kind of import that they are meant to forbid."""

import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

pytest.importorskip("importlinter", reason="needs the lint extra")
LINT = [sys.executable, "-c", "from importlinter.cli import lint_imports_command as main; main()", "--no-cache"]


@pytest.mark.parametrize(
    ("file", "line", "words"),
    [
        ("balanced/core/extra.py", "import balanced.step", "balanced.core is not allowed to import balanced.step"),
        ("balanced/extra.py", "", "balanced.extra"),
        ("balanced/report/extra.py", "import balanced.core.devices", "balanced.report is not allowed to import torch"),
        ("balanced/launch/extra.py", "import omegaconf", "balanced.launch.extra -> omegaconf"),
        ("data/extra.py", "import balanced.core.split", "data is not allowed to import balanced"),
        ("data/extra.py", "from balanced import whole", "data is not allowed to import balanced"),
        ("models/extra.py", "import balanced.utils.errors", "models is not allowed to import balanced"),
        ("models/extra.py", "from balanced.data.text import IGNORED", "models is not allowed to import"),
    ],
)
def test_a_forbidden_import_is_named(tmp_path, file, line, words):
    for package in "balanced", "data", "models":
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text(line)
    done = subprocess.run(LINT, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert done.returncode == 1 and words in done.stdout, done.stdout + done.stderr
