"""What the benchmarks of reuse and of corpora share: the cost of a block of code, and a process to pay it in."""

import contextlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Cost:
    seconds: float = 0
    bytes_written: int = 0


def _sizes_by_inode(folder):
    statuses = (path.lstat() for path in folder.rglob("*") if not path.is_dir())
    return {status.st_ino: status.st_size for status in statuses}


@contextlib.contextmanager
def cost_in(folder):
    """The block's time, and how much `folder` grew. A hard link to a file that was there adds nothing."""
    cost, before = Cost(), _sizes_by_inode(folder)
    started = time.perf_counter()
    yield cost
    cost.seconds = time.perf_counter() - started
    after = _sizes_by_inode(folder)
    cost.bytes_written = sum(max(0, size - before.get(inode, 0)) for inode, size in after.items())


def anonymous_bytes(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem")))


def new_process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(call, *arguments):
    with new_process() as process:
        return process.submit(call, *arguments).result()


def print_header(*titles):
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def exit_with(misses):
    raise SystemExit("\n".join(f"Missed: {miss}" for miss in misses) or 0)
