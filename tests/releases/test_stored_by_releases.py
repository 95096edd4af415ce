"""What each release really stored still opens, hits and resumes.

An archive is what `program.py store` left in FOLDER, under that release and that Python. Git also gives the
release itself, to store again beside today's libraries and on any Python.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import filelock
import pytest
from helpers import REPOSITORY, Scripts

import mapper
from mapper.cli import main

HERE = Path(__file__).parent
RELEASES = {"505b440": "src"}
"""The folder that each is imported from."""
FOLDER = Path("/tmp/arrow-mapper-release")
"""Stored jobs and pickles hold absolute paths."""
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Stored(Scripts):
    flags = ()

    def command(self, name, **options):
        return json.loads(self.python("program.py", name, *self.flags, **options).stdout)

    def as_released(self, name):
        return json.loads((self.folder / "stored.json").read_text())[name]


def from_archive(release, _):
    if not (archive := HERE / release / f"python{PYTHON}.tar.xz").exists():
        pytest.skip(f"no archive was made under Python {PYTHON}")
    with filelock.FileLock(f"{FOLDER}.lock"):
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(mode=0o700)
        with tarfile.open(archive) as files:
            files.extractall(FOLDER, filter="data")
        shutil.copy(HERE / "program.py", FOLDER)
        yield Stored(FOLDER)
        shutil.rmtree(FOLDER)


def extract(release, folder):
    source = subprocess.run(
        ["git", "archive", release, RELEASES[release]], cwd=REPOSITORY, capture_output=True
    )
    if source.returncode:
        pytest.skip(f"this checkout lacks the commit {release}: git fetch --unshallow")
    subprocess.run(["tar", "x"], input=source.stdout, cwd=folder, check=True)


def from_git(release, folder):
    extract(release, folder)
    shutil.copy(HERE / "program.py", folder)
    stored = Stored(folder)
    stored.flags = ("--with-libraries",)
    # This stays in the stored import path, as an older install would.
    stored.command("store", env={"PYTHONPATH": str(folder / RELEASES[release])})
    yield stored


@pytest.fixture(
    params=[(way, release) for release in RELEASES for way in (from_archive, from_git)],
    ids=lambda param: f"{param[1]}-{param[0].__name__}",
)
def stored(request, tmp_path):
    way, release = request.param
    yield from way(release, tmp_path)


def test_what_was_finished_opens_and_hits(stored):
    assert mapper.load(stored.folder / "finished")["y"] == [0, 2, 4, 6, 8, 10]
    assert main(["verify", str(stored.folder / "finished")]) == 0
    # In a process that has imported nothing of ours.
    source = "import json, pickle; print(json.dumps({k: list(v) for k, v in pickle.load(open('datasets.pickle', 'rb')).items()}))"  # noqa: E501
    assert json.loads(stored.python("-c", source).stdout) == stored.as_released("unpickle")
    before, now = stored.as_released("call"), stored.command("call")
    assert len(now) >= 30
    assert all(before[name]["calls"] for name in now)
    assert now == {name: {**before[name], "calls": []} for name in now}


def test_what_was_half_done_goes_on_with_its_stored_function_or_the_same_call(stored):
    expected = {"rows": [{"x": x, "y": x + 10} for x in range(6)], "calls": [4, 5]}
    for way in ("resume", "repeat"):
        assert stored.command(way) == {"closure": expected, "class": expected}, way


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_a_release_opens_an_output_and_a_path_and_refuses_layers(release, pool, scripts, tmp_path):
    extract(release, tmp_path)
    fn = lambda row: {"y": -row["x"]}  # noqa: E731
    layered = pool.map(fn, {"x": [1]})
    folders = [pool.map(fn, layered, output=tmp_path / "out").path, pool.map(fn, {"x": [1], "z": [0]}).path]
    source = "import sys, mapper; print([mapper.load(path)[0]['y'] for path in sys.argv[1:]])"
    environment = {"PYTHONPATH": str(tmp_path / RELEASES[release])}
    assert scripts.python("-c", source, *folders, env=environment).stdout == "[-1, -1]\n"
    assert "newer format" in scripts.python("-c", source, layered._path, env=environment, code=1).stderr
