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
    result = pool.map(WORKLOADS["tensors"].fn, source, format="torch", output=output)
    seconds = time.perf_counter() - started
    if reused := result.history[-1].rows_reused:
        raise SystemExit(f"{reused:,} rows were reused, so this was not the time of a map")
    shutil.rmtree(output)  # So that every run finds the disk and the page cache as the last one did.
    return seconds


def main():
    firsts, seconds = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = folder / ARROW_FILE
        write_arrow_file(WORKLOADS["tensors"], ROWS, folder)
        # In a cache of its own, or the timed maps would take their rows from this result.
        with mapper.Pool(workers=WORKERS, progress=False, cache_dir=folder / "setup") as pool:
            result = pool.map(WORKLOADS["tensors"].fn, source, format="torch", output=folder / "result")
        with mapper.Pool(workers=WORKERS, progress=False, cache_dir=folder / "cache") as pool:
            for _ in range(ROUNDS):
                firsts.append(timed_map(pool, source, folder / "output"))
                seconds.append(timed_map(pool, result, folder / "output"))
    first, second = statistics.median(firsts), statistics.median(seconds)
    print(f"First map {first:.2f} s, mapping its result {second:.2f} s: a ratio of {second / first:.2f}.")
    raise SystemExit(second > NOISE_ALLOWANCE * first)


if __name__ == "__main__":
    main()
