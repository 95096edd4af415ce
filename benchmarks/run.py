"""Run the engines in turn on each workload, check every result, and print the table and the targets."""

import argparse
import importlib
import statistics
import tempfile
from pathlib import Path

from .measure import measure
from .workloads import WORKLOADS

ENGINES = ("floor", "mapper", "datasets")
GROWN_WORKLOADS = ("rows", "audio")
GROWTH = 10


def compare(workload, engines, rows, repeats, scratch):
    """The median seconds and the peak megabytes of each engine."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        inputs = Path(folder, "inputs")
        inputs.mkdir()
        for engine in engines:
            importlib.import_module(f"{__package__}.engines.{engine}").prepare(workload, rows, inputs)
        timed = [
            {engine: measure(engine, workload.name, inputs) for engine in engines} for _ in range(repeats)
        ]
        sampled = {engine: measure(engine, workload.name, inputs, sample_memory=True) for engine in engines}
    checksums = {(engine, run[engine]["checksum"]) for run in [*timed, sampled] for engine in engines}
    if len({checksum for _, checksum in checksums}) > 1:
        raise SystemExit(f"the results of {workload.name} differ: {sorted(checksums)}")
    return {
        engine: (
            statistics.median(run[engine]["seconds"] for run in timed or [sampled]),
            sampled[engine]["peak_mb"],
        )
        for engine in engines
    }


def targets(results, grown):
    """Each as (what, ratio, whether it is met)."""
    if "datasets" in results.get("rows", ()):
        ratio = results["rows"]["datasets"][0] / results["rows"]["mapper"][0]
        yield "`rows`: speed against `datasets`, at least 4", ratio, ratio >= 4
    if "datasets" in results.get("audio", ()):
        ratio = results["audio"]["datasets"][1] / results["audio"]["mapper"][1]
        yield "`audio`: memory of `datasets` against ours, at least 8", ratio, ratio >= 8
    for name, figures in grown.items():
        ratio = figures["mapper"][1] / results[name]["mapper"][1]
        yield f"`{name}`: our memory at {GROWTH} times the rows, at most 1.2", ratio, ratio <= 1.2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-growth", action="store_true", help="skip the runs at ten times the rows")
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 35 GB free")
    arguments = parser.parse_args()

    engines = arguments.engines
    print("| Workload |", " | ".join(f"{engine} {unit}" for unit in ("s", "MB") for engine in engines), "|")
    print("|---" * (1 + 2 * len(engines)) + "|")
    results, grown = {}, {}
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        figures = results[name] = compare(
            workload, engines, workload.rows, arguments.repeats, arguments.scratch
        )
        cells = [f"{seconds:.2f}" for seconds, _ in figures.values()] + [
            f"{mb:,.0f}" for _, mb in figures.values()
        ]
        print(f"| `{name}` |", " | ".join(cells), "|", flush=True)
        if name in GROWN_WORKLOADS and "mapper" in engines and not arguments.no_growth:
            grown[name] = compare(workload, ("mapper",), GROWTH * workload.rows, 0, arguments.scratch)
    print("\n| Target | Measured | |\n|---|---|---|")
    verdicts = list(targets(results, grown))
    for what, ratio, is_met in verdicts:
        print(f"| {what} | {ratio:.2f} | {'met' if is_met else 'MISSED'} |")
    raise SystemExit(not all(is_met for _, _, is_met in verdicts))


if __name__ == "__main__":
    main()
