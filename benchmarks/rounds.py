"""Let the engines take turns on one input, and check each result against the floor's."""

import math
import sys
import tempfile
from pathlib import Path

from .engines import ENGINES, modes
from .figures import CACHE_HIT
from .measure import measure, measure_cache_hit

MAX_LAG_RATIO = 1.25


class Rounds:
    """Adds each run to `figures`, and calls `save` after it. An engine that fails takes no more turns."""

    def __init__(self, workload, rows, case, folder, figures, save):
        self._workload, self._rows, self._case = workload, rows, case
        self._inputs = folder / "inputs"
        self._figures, self._save = figures, save
        self._right_checksum = None
        self._failed = set()

    def run(self, engines, repeats, sampled, cached):
        """Of `engines`, those in `sampled` also get a run for memory, and those in `cached` a cache hit."""
        all_modes = [mode for engine in engines for mode in modes(engine)]
        self._inputs.mkdir()
        for prepare in dict.fromkeys(ENGINES[mode].load().prepare for mode in ("floor", *all_modes)):
            prepare(self._workload, self._rows, self._inputs)
        if engines[0] != "floor":
            self._turn("floor")
        for _ in range(repeats):
            for mode in [mode for engine in engines for mode in self._contenders(engine)]:
                self._turn(mode, then_hit=mode in cached)
        for engine in engines:
            if engine in sampled:
                mode = self._figures.fastest_mode(self._workload.name, engine, self._case)
                self._turn(mode, sample_memory=True)

    def _contenders(self, engine):
        """Its modes, less those too far behind to be the fastest in the end."""
        best = {
            mode: min(
                self._figures.values("seconds", self._workload.name, mode, self._case), default=math.inf
            )
            for mode in modes(engine)
        }
        return [mode for mode, seconds in best.items() if seconds <= MAX_LAG_RATIO * min(best.values())]

    def _turn(self, mode, sample_memory=False, then_hit=False):
        if mode in self._failed:
            return
        with tempfile.TemporaryDirectory(dir=self._inputs.parent) as folder:
            job = (mode, self._workload.name, self._inputs, Path(folder))
            self._record(mode, self._case, measure(*job, sample_memory=sample_memory))
            if then_hit and mode not in self._failed:
                self._record(mode, CACHE_HIT, measure_cache_hit(*job))

    def _record(self, mode, case, run):
        if "error" not in run:
            if self._right_checksum is None and mode == "floor":
                self._right_checksum = run["checksum"]
            if run["checksum"] != self._right_checksum:
                run["error"] = "the result is not the floor's"
        if "error" in run:
            self._failed.add(mode)
        name = self._workload.name
        self._figures.runs.append({"workload": name, "rows": self._rows, "case": case, "engine": mode, **run})
        self._save()
        print(f"{name}, {case}, {mode}: {_outcome(run)}", file=sys.stderr, flush=True)


def _outcome(run):
    if "error" in run:
        return f"FAILED: {run['error']}"
    figure = f"{run['seconds']:.3f} s" if "seconds" in run else f"{run['peak_mb']:,.0f} MB"
    late = [name for name in run["imports_on_the_clock"] if name.startswith("mapper.")]
    return f"{figure}, with the import of {', '.join(late)}" if late else figure
