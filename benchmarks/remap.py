"""Mapping a result again should be no slower than the first map: 1,000 point clouds, as torch tensors."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import mapper

from .engines.common import ARROW_FILE, WORKERS, write_arrow_file
from .workloads import WORKLOADS

ROWS = 1000
ROUNDS = 5
NOISE_ALLOWANCE = 1.1


def timed_map(pool, source, output):
    started = time.perf_counter()
    pool.map(WORKLOADS["tensors"].fn, source, format="torch", output=output)
    seconds = time.perf_counter() - started
    shutil.rmtree(output)  # So that every run finds the disk and the page cache as the last one did.
    return seconds


def main():
    firsts, seconds = [], []
    with tempfile.TemporaryDirectory() as name, mapper.Pool(workers=WORKERS, progress=False) as pool:
        folder = Path(name)
        write_arrow_file(WORKLOADS["tensors"], ROWS, folder)
        result = pool.map(
            WORKLOADS["tensors"].fn, folder / ARROW_FILE, format="torch", output=folder / "result"
        )
        for _ in range(ROUNDS):
            firsts.append(timed_map(pool, folder / ARROW_FILE, folder / "output"))
            seconds.append(timed_map(pool, result, folder / "output"))
    first, second = statistics.median(firsts), statistics.median(seconds)
    print(f"First map {first:.2f} s, mapping its result {second:.2f} s: a ratio of {second / first:.2f}.")
    raise SystemExit(second > NOISE_ALLOWANCE * first)


if __name__ == "__main__":
    main()
