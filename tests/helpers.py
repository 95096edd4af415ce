import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

REPOSITORY = Path(__file__).parents[1]
PUBLIC_FILES = REPOSITORY.parent / "shared" / "formats"


def slow(*values, **options):
    """A test's parameters, for a case that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def numbers(count):
    return {"x": list(range(count))}


def returning(*values):
    """A function whose column `v` is `values[x]`, and its input."""
    return (lambda row: {"v": values[row["x"]]}), numbers(len(values))


def write_arrow(path, table, *, stream=False, rows_a_batch=None, **options):
    new_writer = pa.ipc.new_stream if stream else pa.ipc.new_file
    with new_writer(str(path), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows_a_batch)
    return path


def shards_of(folder):
    return sorted(Path(folder).glob("*.arrow"))


def manifest_of(folder):
    return json.loads((Path(folder) / "_manifest.json").read_text())


def listing(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in Path(folder).rglob("*")}


def files_in(folder):
    """The size of each, once however many links it has."""
    return {
        one.st_ino: one.st_size for one in (path.stat() for path in Path(folder).rglob("*") if path.is_file())
    }


@contextlib.contextmanager
def replace_unseen(path):
    """Whatever the block writes, the file keeps its size and its modification time."""
    before = os.stat(path)
    yield
    assert os.stat(path).st_size == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def python_blocks(page):
    """The code of a Markdown file's fenced Python blocks, in order."""
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", Path(page).read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(code) for _, code in blocks]


def check_page(page, scripts, **options):
    """Runs a page's code beside the files that it names. It must print what its `# ->` comments say."""
    pq.write_table(pa.table({"text": ["a fine read", "dull"]}), scripts.folder / "reviews.parquet")
    (scripts.folder / "orders.csv").write_text("zip,price\n00123,9.5\n10115,20\n75001,3\n")
    code = "\n".join(python_blocks(page))
    printed = iter(scripts.run(code, **options).stdout.splitlines())
    for promised in re.findall(r"# -> (.*)", code):
        assert any(line.startswith(promised) for line in printed), promised


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return found


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Calls:
    """A log that any process can add to. It holds only a path, so it does not change a fingerprint."""

    def __init__(self, path):
        self.path = str(path)

    def add(self, value):
        with open(self.path, "a") as file:
            file.write(json.dumps(value) + "\n")

    def seen(self):
        if not os.path.exists(self.path):
            return []
        with open(self.path) as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    def meet(self, count):
        """Wait for `count` processes to get here. Otherwise a worker that starts early may do all the work."""
        self.add(os.getpid())
        wait_until(lambda: len(set(self.seen())) >= count, seconds=90)

    def take(self):
        seen = self.seen()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        return seen


class Scripts:
    """Runs Python programs as a user would, in a folder and with a cache of their own."""

    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def write(self, name, code):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(code))
        return path

    def start(self, *arguments, env=(), wrapper=(), **options):
        environment = {
            **os.environ,
            "MAPPER_CACHE_DIR": str(self.folder / "cache"),
            "PYTHONDONTWRITEBYTECODE": "1",
            **dict(env),
        }
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
        command = [*wrapper, sys.executable, *map(str, arguments)]
        self._started.append(subprocess.Popen(command, cwd=self.folder, env=environment, **options))
        return self._started[-1]

    def python(self, *arguments, code=0, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=200)
        assert process.returncode == code, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run(self, source, *arguments, **options):
        return self.python(self.write("script.py", source), *arguments, **options)

    def kill_all(self):
        for process in self._started:
            process.kill()
            process.wait()
