"""The package as users get it."""

import subprocess
import sys
import sysconfig

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import REPOSITORY, python_blocks


@pytest.fixture(autouse=True)
def _only_what_is_installed(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)


def check_installation(python, folder):
    pq.write_table(pa.table({"text": ["a fine read", "dull"]}), folder / "reviews.parquet")

    def run(*command):
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout

    example = python_blocks(REPOSITORY / "README.md")[0]
    assert run(python, "-c", example) == "{'text': 'a fine read', 'n_words': 3}\n"
    assert "most functions" in run(python.with_name("mapper"), "demo")
    location = run(python, "-c", "import mapper; print(mapper.__path__[0])").strip()
    assert location.startswith(str(folder))
    assert (folder / location / "py.typed").exists()


@pytest.mark.slow
def test_the_demo_and_the_readmes_example_run_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, REPOSITORY], check=True
    )
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    # The dependencies are borrowed from this environment; the slow test below installs its own.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    check_installation(python, tmp_path)


@pytest.mark.slow
def test_they_run_from_a_git_url_with_only_the_declared_dependencies(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    subprocess.run([tmp_path / "env/bin/pip", "install", "--quiet", f"git+{REPOSITORY.as_uri()}"], check=True)
    check_installation(tmp_path / "env/bin/python", tmp_path)
