"""Print the tables and draw the chart from saved figures. Exits with 1 on a miss or a failed run."""

import argparse
import math
from pathlib import Path

from .chart import draw
from .engines import NAMES, modes
from .figures import CACHE_HIT, GROWN, GROWTH, PLAIN, Figures
from .targets import targets

SIDE_MEASURES = (
    ("cache hit", "mapper", CACHE_HIT),
    ("cache hit of datasets", "datasets", CACHE_HIT),
    ("one worker", "mapper-one-worker", PLAIN),
    (f"{GROWTH} times the rows", "mapper", GROWN),
)


def _cell(value, spec):
    return "" if math.isnan(value) else format(value, spec)


def _print_table(header, lines):
    if lines:
        print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
        for line in lines:
            print(f"| {' | '.join(line)} |")


def _print_engines(figures, title, figure, spec):
    columns = {
        name: [_cell(figure(w, engine), spec) for w in figures.workloads] for engine, name in NAMES.items()
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    if columns:
        labels = [f"`{workload}`" for workload in figures.workloads]
        _print_table([title, *columns], list(zip(labels, *columns.values(), strict=True)))


def _print_modes(figures):
    chosen = [
        f"`{workload}` {figures.fastest_mode(workload, engine)}"
        for engine in NAMES
        for workload in figures.workloads
        if len(modes(engine)) > 1 and not math.isnan(figures.seconds(workload, engine))
    ]
    if chosen:
        print(f"\nFastest modes: {', '.join(chosen)}.")


def _print_side_measures(figures):
    lines = [
        (f"`{workload}`", what, f"{seconds:.3f}", _cell(figures.megabytes(workload, engine, case), ",.0f"))
        for workload in figures.workloads
        for what, engine, case in SIDE_MEASURES
        if not math.isnan(seconds := figures.seconds(workload, engine, case))
    ]
    _print_table(["Workload", "Measure", "Seconds", "Peak MB"], lines)


def _print_targets(figures):
    """Whether all is well."""
    every = targets(figures)
    judged = [target for target in every if target.is_measured]
    lines = [
        (
            f"`{target.workload}`",
            target.what,
            f"{target.relation} {target.bound}",
            format(target.measured, ".2f" if target.bound else "d"),
            "met" if target.is_met else "MISSED",
        )
        for target in judged
    ]
    _print_table(["Workload", "Measure", "Target", "Measured", ""], lines)
    met = sum(target.is_met for target in judged)
    print(f"\nTargets: {met} met, {len(judged) - met} missed, {len(every) - len(judged)} not measured.")
    for run in figures.failures:
        lines = run["error"].strip().splitlines()
        print(f"FAILED: {run['engine']} on `{run['workload']}` ({run['case']}): {lines[-1]}")
    return met == len(judged) and not figures.failures


def report(figures, chart_path):
    """Whether every measured target is met and every result was right."""
    machine = figures.machine
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    print(f"{machine['cores']} cores, {machine['memory_gib']} GiB, {versions}.")
    if figures.scale != 1:
        print(f"A trial on {figures.scale:g} of the rows: the targets are meant for all of them.")
    _print_engines(figures, "Seconds", figures.seconds, ".2f")
    _print_engines(figures, "Peak MB", figures.megabytes, ",.0f")
    _print_modes(figures)
    _print_side_measures(figures)
    is_well = _print_targets(figures)
    draw(figures, chart_path)
    return is_well


def add_file_options(parser):
    parser.add_argument("--figures", type=Path, default="build/benchmark.json", help="default: %(default)s")
    parser.add_argument(
        "--chart", type=Path, default="docs/images/benchmark.svg", help="default: %(default)s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_file_options(parser)
    arguments = parser.parse_args()
    raise SystemExit(not report(Figures.read(arguments.figures), arguments.chart))


if __name__ == "__main__":
    main()
