"""Exact dedup, near dedup and packing beside their peers, at two sizes. Each run has a process of its own."""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from . import corpus_work as work
from .costs import anonymous_bytes, exit_with, in_new_process, new_process, print_header, print_row
from .measure import SAMPLE_SECONDS, tree_bytes

ROUNDS, GROWTH = 3, 10
MAX_BYTES_A_ROW = 50
MAX_MEMORY_GROWTH = 1.25
MAX_SHARE_OF_MEMORY = 0.7
"""Of the machine's. A peer that takes more is ended."""
STARTED, FINISHED = "started", "finished"


class Work(NamedTuple):
    title: str
    size: int
    write: Callable
    engines: dict[str, Callable]
    arguments: dict
    least_speed: float | None
    """Of ours, against the faster peer."""


EXACT = {"Ours": work.dedup_ours, "Polars": work.dedup_polars, "DuckDB": work.dedup_duckdb}
NEAR = {"Ours": functools.partial(work.dedup_ours, near=work.NEAR), "datasketch": work.dedup_datasketch}
PACK = {"Ours": work.pack_ours, "TRL": work.pack_trl, "A copy": work.copy_tokens}
WORKS = {
    "exact": [
        Work("Exact dedup, to row numbers", 10_000_000, work.write_texts, EXACT, {}, 1 / 1.5),
        Work("Exact dedup, rows written", 10_000_000, work.write_texts, EXACT, {"saves": True}, 1 / 1.5),
    ],
    "near": [Work("Near dedup", 100_000, work.write_documents, NEAR, {}, 5)],
    "pack": [
        Work("Pack, best fit", 100_000_000, work.write_tokens, PACK, {"split": False}, 3),
        Work("Pack across documents", 100_000_000, work.write_tokens, PACK, {"split": True}, 3),
    ],
}


class Run(NamedTuple):
    seconds: float
    caller_bytes: int
    tree_bytes: int


def timed(engine, folder, output, arguments):
    steps = engine(folder, output, **arguments)
    next(steps)
    (folder / STARTED).touch()
    began_at = time.perf_counter()
    next(steps)
    seconds = time.perf_counter() - began_at
    (folder / FINISHED).touch()
    np.save(folder / "result.npy", next(steps))
    return seconds


def run_once(engine, folder, arguments, samples):
    """None if it ran out of memory. Reading a whole tree's memory slows it, so such a run's time does not count."""
    (output := folder / "output").mkdir()
    caller = tree = 0
    try:
        with new_process() as process:
            pid = process.submit(os.getpid).result()
            running = process.submit(timed, engine, folder, output, arguments)
            while not running.done() and not (folder / FINISHED).exists():
                caller = max(caller, anonymous_bytes(pid))
                tree = max(tree, tree_bytes(pid)) if samples and (folder / STARTED).exists() else tree
                if caller > MAX_SHARE_OF_MEMORY * psutil.virtual_memory().total:
                    psutil.Process(pid).kill()
                    break
                time.sleep(SAMPLE_SECONDS)
            return Run(running.result(), caller, tree)
    except BrokenProcessPool:
        if caller > MAX_SHARE_OF_MEMORY * psutil.virtual_memory().total:
            return None
        raise
    finally:
        shutil.rmtree(output)
        for name in (STARTED, FINISHED):
            (folder / name).unlink(missing_ok=True)


def checked(one, name, folder, misses):
    """A remark on the result."""
    result = np.load(folder / "result.npy")
    if one.write is work.write_documents:
        recall, wrong = work.judge_documents(folder, result)
        if name == "Ours" and (recall < work.MIN_RECALL or wrong):
            misses.append(f"{one.title}: finds {work.MIN_RECALL:.0%}, and merges no unlike rows")
        return f"finds {recall:.2%}, {wrong} wrong"
    is_packing = one.write is work.write_tokens
    if problem := (work.check_tokens if is_packing else work.check_texts)(folder, result):
        raise SystemExit(f"{one.title}, {name}: {problem}")
    return f"{result[0] / result[2] / work.LENGTH:.2%} full" if is_packing and name != "A copy" else ""


def compare(one, size, folder, rounds, misses):
    """Prints a row for each engine, and returns our peak memory."""
    ours = run_once(one.engines["Ours"], folder, one.arguments, samples=True)
    runs, remarks = {name: [] for name in one.engines}, {}
    for _ in range(rounds):
        for name, engine in one.engines.items():
            if None not in runs[name]:
                runs[name].append(run := run_once(engine, folder, one.arguments, samples=False))
                remarks[name] = checked(one, name, folder, misses) if run else "out of memory"
    seconds = {
        name: statistics.median(run.seconds for run in own) for name, own in runs.items() if None not in own
    }
    caller = {name: max(run.caller_bytes for run in runs[name]) for name in seconds}
    for name in runs:
        figures = [""] * 3
        if name in seconds:
            figures = [
                f"{seconds[name]:.2f}",
                f"{seconds[name] / seconds['Ours']:.2f}",
                f"{caller[name] / 1e6:,.0f}",
            ]
        whole = f"{ours.tree_bytes / 1e6:,.0f}" * (name == "Ours")
        print_row(one.title, f"{size:,}", name, *figures, whole, remarks[name])
    peers = [value for name, value in seconds.items() if name not in ("Ours", "A copy")]
    if peers and min(peers) / seconds["Ours"] < one.least_speed:
        misses.append(f"{one.title}, {size:,}: {one.least_speed:.2g} times the faster peer's speed")
    if one.write is work.write_texts and caller["Ours"] >= MAX_BYTES_A_ROW * size:
        misses.append(f"{one.title}, {size:,}: under {MAX_BYTES_A_ROW} bytes a row in the caller")
    return ours.tree_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--scales", nargs="+", type=float, default=[1, GROWTH])
    parser.add_argument("--rounds", type=int, help=f"by default {ROUNDS}, and 1 above the usual size")
    parser.add_argument("--scratch", help="a folder with 40 GB free")
    arguments, misses, peaks = parser.parse_args(), [], {}
    print_header("Work", "Size", "Engine", "Seconds", "Against ours", "Caller MB", "All MB", "Result")
    for name, scale in ((name, scale) for name in arguments.works for scale in arguments.scales):
        size = int(WORKS[name][0].size * scale)
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            in_new_process(WORKS[name][0].write, Path(folder), size)
            for one in WORKS[name]:
                peak = compare(
                    one, size, Path(folder), arguments.rounds or (ROUNDS if scale <= 1 else 1), misses
                )
                if name == "pack" and peak > MAX_MEMORY_GROWTH * peaks.setdefault(one.title, peak):
                    misses.append(f"{one.title}: flat memory")
    exit_with(dict.fromkeys(misses))


if __name__ == "__main__":
    os.environ["MAPPER_PROGRESS"] = "0"
    main()
