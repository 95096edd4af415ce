"""What it costs to record one file a row, and to check them all on a cache hit."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import mapper

from .engines.common import WORKERS

FILES = (100_000, 1_000_000)
FILES_A_FOLDER = 1000
ROUNDS = 5
MAX_HIT_IN_STATS = 2


def size_of_file(row):
    with open(row["path"], "rb") as file:
        return {"size": len(file.read())}


def write_files(folder, count):
    paths = [f"{folder}/{number // FILES_A_FOLDER}/{number}.txt" for number in range(count)]
    for number, path in enumerate(paths):
        if number % FILES_A_FOLDER == 0:
            os.mkdir(os.path.dirname(path))
        Path(path).write_text(f"file {number}")
    return paths


def stat_all(paths):
    for path in paths:
        os.stat(path)


def seconds_for(call, *arguments, **options):
    started = time.perf_counter()
    call(*arguments, **options)
    return time.perf_counter() - started


def measure(folder, count):
    """Prints a row of the table, and returns a hit's time in units of the time to stat."""
    paths = write_files(folder, count)
    rows = mapper.load({"path": paths}).save(folder / "rows")
    with mapper.Pool(workers=WORKERS, cache_dir=folder / "cache", progress=False) as pool:
        pool.map(size_of_file, rows.select([0]))
        unwatched = seconds_for(pool.map, size_of_file, rows, version="1")
        watched = seconds_for(pool.map, size_of_file, rows)
        pairs = [
            (seconds_for(pool.map, size_of_file, rows), seconds_for(stat_all, paths)) for _ in range(ROUNDS)
        ]
        result = pool.map(size_of_file, rows)
    hit, stat = map(statistics.median, zip(*pairs, strict=True))
    record_bytes = sum(path.stat().st_size for path in result.path.glob("_reads/*"))
    cells = (f"{seconds:.2f}" for seconds in (unwatched, watched, hit, stat))
    print(f"| {count:,} | {' | '.join(cells)} | {record_bytes / count:.0f} |", flush=True)
    return hit / stat


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=FILES)
    print("| Files | First run, unrecorded, s | First run, s | Cache hit, s | `os.stat`, s | Bytes a file |")
    ratios = []
    for count in parser.parse_args().files:
        with tempfile.TemporaryDirectory() as name:
            ratios.append(measure(Path(name), count))
    print(f"A hit takes at most {max(ratios):.2f} times as long as to stat the files.")
    raise SystemExit(max(ratios) > MAX_HIT_IN_STATS)


if __name__ == "__main__":
    main()
