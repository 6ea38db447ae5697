"""Tab completion, typed into a real bash."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("bash"), reason="needs bash and a terminal")
# Each line is typed, then a Tab, and must become the other.
LINES = {
    "balanced tr": "balanced train",
    "balanced train parallel=dd": "balanced train parallel=ddp",
    "balanced train -m seed=1,2 trainer.batch": "balanced train -m seed=1,2 trainer.batch_size=",
    "balanced check model=mlp model.lay": "balanced check model=mlp model.layers=",
    "balanced plan --gpus 4 parallel.gpu": "balanced plan --gpus 4 parallel.gpu0_bsz=",
    "balanced train --config-dir mine model=ow": "balanced train --config-dir mine model=own",
    "balanced compare mine/m": "balanced compare mine/model",
    "balanced train model=none trainer.bat": "balanced train model=none trainer.bat",
    "python train.py optimizer=sg": "python train.py optimizer=sgd",
}


def test_tab_completes_commands_choices_settings_and_folders(tmp_path):
    import pty

    (tmp_path / "mine/model").mkdir(parents=True)
    (tmp_path / "mine/model/own.yaml").write_text("_target_: own.Net\n")
    shutil.copy(ROOT / "train.py", tmp_path)
    typed = [f'eval "$({command} -sc install=bash)"\n' for command in ("balanced train", "python train.py")]
    typed += [f"{line}\t\x01echo >>lines \n" for line in LINES]  # Ctrl-A goes to the start of the line
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "TERM": "dumb", "HISTFILE": ""}
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
        keys.write("".join([*typed, "exit\n"]).encode())
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True, "start_new_session": True}
        shell = subprocess.run(["bash", "--norc", "-i"], stdin=stdin, **options)
    assert (tmp_path / "lines").read_text().splitlines() == list(LINES.values())
    assert not re.search("Error|Traceback|Could not", shell.stdout + shell.stderr)
    assert not (tmp_path / "outputs").exists()


def test_a_shell_that_has_no_completion_is_refused(cli):
    cli("-sc", "install=csh").refused("install=csh", "bash, zsh or fish")
