"""One `datasets` script on each workload, under plain Python and under `mapper run`."""

import argparse
import math
import statistics
import sys
import tempfile
import time
from pathlib import Path

from .costs import exit_with, print_header, print_row
from .engines.datasets import STREAM, prepare
from .measure import measure_command
from .workloads import WORKLOADS

LAUNCHERS = {"python": [], "mapper run": ["-m", "mapper", "run"]}
LEAST_SPEED = {**dict.fromkeys(WORKLOADS, 1), "rows": 4, "tiny": 0}
MOST_MEMORY = {"audio": 1 / 8}


def run_once(launcher, name, inputs, sample_memory):
    with tempfile.TemporaryDirectory(dir=inputs) as folder:
        # `datasets` caches beside its input.
        Path(folder, "output").mkdir()
        Path(folder, "output", STREAM).hardlink_to(inputs / STREAM)
        command = [sys.executable, *LAUNCHERS[launcher], "-m", f"{__package__}.their_script", name, folder]
        started_at = time.time()
        figures = measure_command(command, Path(folder), sample_memory)
        if "error" in figures or "datasets runs this" in Path(folder, "log").read_text():
            raise SystemExit(f"{name} under {launcher}: {Path(folder, 'log').read_text()}")
    return {**figures, "whole": figures["ended_at"] - started_at}


def compare(name, inputs, repeats):
    """For each figure, its median under each launcher."""
    prepare(WORKLOADS[name], WORKLOADS[name].rows, inputs)
    turns = [
        [run_once(one, name, inputs, turn == repeats) for one in LAUNCHERS] for turn in range(repeats + 1)
    ]
    if len({run["checksum"] for turn in turns for run in turn}) > 1:
        raise SystemExit(f"the results of {name} differ")
    *timed, sampled = turns
    medians = (
        [statistics.median(run[key] for run in runs) for runs in zip(*timed, strict=True)]
        for key in ("whole", "seconds")
    )
    return *medians, [run["peak_mb"] for run in sampled]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median stands")
    arguments, misses = parser.parse_args(), []
    print_header("Workload", *(f"{what}, {one}" for what in ("Script", "Map", "Peak") for one in LAUNCHERS))
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as inputs:
            whole, mapping, memory = compare(name, Path(inputs), arguments.repeats)
        print_row(
            name, *(f"{one:.2f} s" for one in (*whole, *mapping)), *(f"{one:,.0f} MB" for one in memory)
        )
        if (speed := whole[0] / whole[1]) < LEAST_SPEED[name]:
            misses.append(f"{name} is {speed:.2f} times as fast, where the aim is {LEAST_SPEED[name]}")
        if (share := memory[1] / memory[0]) > MOST_MEMORY.get(name, math.inf):
            misses.append(f"{name} takes {share:.3f} of the memory, where the aim is {MOST_MEMORY[name]}")
    exit_with(misses)


if __name__ == "__main__":
    main()
