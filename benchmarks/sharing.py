"""What large values cost: one that the function captures, and a table in memory as the input."""

import contextlib
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

import mapper
from mapper_workers.limits import process_bytes

from .costs import exit_with, in_new_process, print_header, print_row

SIZE = 300_000_000
SHARDS = 20
ROUNDS = 7
MAX_COPIES = 0.1


@contextlib.contextmanager
def warm_pool(**settings):
    with (
        tempfile.TemporaryDirectory() as folder,
        mapper.Pool(workers=2, cache_dir=folder, progress=False, durable=False, **settings) as pool,
    ):
        pool.map(lambda row: {"y": np.ones(1).sum()}, {"x": [0]})
        yield pool, Path(folder)


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def captured(step):
    """Seconds, and copies in the caller and in a worker. Each call touches every page."""
    array = np.ones(SIZE // 8 * step)[::step]

    def fn(row):
        return {"total": array[::512].sum(), "own": process_bytes(os.getpid())}

    with warm_pool(shard_size=1) as (pool, _):
        least = pool.map(lambda row: {"own": process_bytes(os.getpid())}, {"x": [0]})[0]["own"]
        before, started = peak_bytes(), time.perf_counter()
        result = pool.map(fn, {"x": list(range(SHARDS))})
        return (
            time.perf_counter() - started,
            (peak_bytes() - before) / SIZE,
            (max(result["own"]) - least) / SIZE,
        )


def cpu_seconds(call):
    started = time.process_time()
    call()
    return time.process_time() - started


def table_as_input():
    """The caller's CPU seconds for a job; and those of the least that it must do, two hashes and a write."""
    values = np.arange(SIZE // 8)
    table = pa.table({"x": values})
    options = {
        "batched": True,
        "batch_size": 10**6,
        "format": "arrow",
        "remove_columns": ["x"],
        "cache": False,
    }
    with warm_pool() as (pool, folder):

        def job():
            pool.map(lambda batch: {"n": [len(batch)]}, table, **options)

        def least():
            xxhash.xxh3_128_digest(values)
            (folder / "plain").write_bytes(values)
            xxhash.xxh3_128_digest(values)
            (folder / "plain").unlink()

        rounds = [(cpu_seconds(job), cpu_seconds(least)) for _ in range(ROUNDS)]
    return np.min(rounds, axis=0)


def main():
    misses = []
    print_header(f"Captured, {SIZE // 10**6} MB", f"{SHARDS} shards", "Copies in the caller", "In a worker")
    for name, step in {"An array": 1, "Every other element of one": 2}.items():
        seconds, *copies = in_new_process(captured, step)
        print_row(name, f"{seconds:.2f} s", *(f"{one:.2f}" for one in copies))
        if max(copies) > MAX_COPIES:
            misses.append(f"{name.lower()} is copied")
    ours, plain = in_new_process(table_as_input)
    print(f"\nA table as input: {ours:.2f} s of the caller's CPU, {ours / plain:.2f} times the least")
    exit_with(misses)


if __name__ == "__main__":
    main()
