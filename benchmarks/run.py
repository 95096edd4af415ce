"""Run the engines in turn on each workload, check every result, and report the figures and the targets."""

import argparse
import tempfile
from pathlib import Path

from .engines import NAMES, suits
from .figures import GROWN, GROWTH, PLAIN, Figures
from .report import add_file_options, report
from .rounds import Rounds
from .targets import CACHED_WORKLOADS, GROWN_WORKLOADS
from .workloads import WORKLOADS

EXTRAS = ("memory", "cache-hit", "one-worker", "growth")


def _engines_for(workload, engines, extras):
    chosen = [name for name in NAMES if name in engines]
    if "mapper" in chosen and "one-worker" in extras:
        chosen.append("mapper-one-worker")
    return [name for name in chosen if suits(name, workload)]


def _plan(arguments):
    """Each as (workload, rows, case, engines, those of them that also get a cache hit)."""
    extras = arguments.extras
    for workload in map(WORKLOADS.get, arguments.workloads):
        name = workload.name
        # `tiny` stands for the cold start at any scale.
        rows = workload.rows if name == "tiny" else max(round(arguments.scale * workload.rows), 1)
        engines = _engines_for(name, arguments.engines, extras)
        cached = ("mapper", "datasets") if "cache-hit" in extras and name in CACHED_WORKLOADS else ()
        if engines:
            yield workload, rows, PLAIN, engines, cached
        if "growth" in extras and "mapper" in engines and name in GROWN_WORKLOADS:
            yield workload, GROWTH * rows, GROWN, ["mapper"], ()


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument(
        "--extras", nargs="*", choices=EXTRAS, default=EXTRAS, help="measures besides the time"
    )
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median stands")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the rows, for a trial")
    parser.add_argument("--scratch", help="a folder on the disk to measure, with 35 GB free")
    add_file_options(parser)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.scale <= 0:
        parser.error("--repeats and --scale must be above 0")
    return arguments


def main():
    arguments = _arguments()
    figures = Figures(arguments.scale)
    sampled = NAMES.keys() - {"mapper-second-job"} if "memory" in arguments.extras else ()
    for workload, rows, case, engines, cached in _plan(arguments):
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
            folder = Path(name).absolute()
            rounds = Rounds(workload, rows, case, folder, figures, lambda: figures.write(arguments.figures))
            rounds.run(engines, arguments.repeats, sampled, cached)
    raise SystemExit(not report(figures, arguments.chart))


if __name__ == "__main__":
    main()
