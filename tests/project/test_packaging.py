"""The project as a user installs it: from a wheel and from a git URL, with no network."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT

PLACES = {"balanced": "balanced", "conf": "balanced/conf", "data": "balanced/data", "models": "balanced/models"}
OFFLINE = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check"]
HAS_GIT = bool(shutil.which("git")) and (ROOT / ".git").exists()


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *arguments):
    run(sys.executable, "-m", "pip", command, *OFFLINE, *arguments)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since a build writes into the source and picks up what an earlier build left there."""
    copy = tmp_path_factory.mktemp("source") / "project"
    unwanted = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist", "outputs")
    if not HAS_GIT:
        return shutil.copytree(ROOT, copy, ignore=unwanted)
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--wheel-dir", folder, shutil.copytree(source, folder / "project"))
    (built,) = folder.glob("*.whl")
    return built


def assert_trains(requirement, tmp_path):
    site, home = tmp_path / "site", tmp_path / "home"
    pip("install", "--no-compile", "--target", site, requirement)
    home.mkdir()
    for name in "models", "data", "conf":
        (home / f"{name}.py").write_text(f"raise SystemExit('the user\\'s own {name}.py was imported')\n")
    options = {"cwd": home, "env": os.environ | {"PYTHONPATH": str(site)}}
    # The checkout may be installed too, and must not be what runs.
    assert run(sys.executable, "-c", "import balanced; print(*balanced.__path__)", **options).strip() == str(
        site / "balanced"
    )
    command = shutil.which("balanced", path=os.pathsep.join(str(site / name) for name in ("bin", "Scripts")))
    run(command, "train", "parallel=balanced", "parallel.gpu0_bsz=2", "trainer.max_steps=2", **options)
    (path,) = home.glob("outputs/**/summary.json")
    summary = json.loads(path.read_text())
    assert (summary["status"], summary["steps"], summary["split"][0]) == ("finished", 2, 2)


def test_the_wheel_adds_one_name_and_holds_every_file(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert {name.split("/")[0] for name in names} == {"balanced"}
    expected = {
        f"{place}/{path.relative_to(source / folder).as_posix()}"
        for folder, place in PLACES.items()
        for path in (source / folder).rglob("*")
        if path.suffix in (".py", ".yaml")
    }
    assert not (expected | {"balanced/data/digits.csv.gz", "balanced/py.typed"}) - names


def test_installed_from_the_wheel_it_trains_beside_a_users_modules(wheel, tmp_path):
    assert_trains(wheel, tmp_path)


@pytest.mark.skipif(not HAS_GIT, reason="needs git and a clone")
@pytest.mark.slow
def test_installed_from_a_git_url_it_trains(source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "Add the source"]:
        run("git", *command, cwd=repository)
    assert_trains(f"git+{repository.as_uri()}", tmp_path)


@pytest.mark.skipif(sys.platform == "win32", reason="runs bash")
def test_the_run_script_installs_the_torch_that_is_asked_for_over_another(tmp_path):
    for name in "run", "pyproject.toml":
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    (python := tmp_path / ".venv/bin/python").parent.mkdir(parents=True)
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o755)

    def output(wanted):
        command, environment = ["bash", tmp_path / "run", "train"], os.environ | {"TORCH": wanted}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert "torch==" not in output("") and "install -q torch==2.13.0+cu126" in output("torch==2.13.0+cu126")
