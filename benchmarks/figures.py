"""Every run's raw figures, kept in a JSON file, and what stands for each engine."""

import importlib.metadata
import json
import math
import os
import platform
import statistics
from dataclasses import asdict, dataclass, field

import psutil

from .engines import modes

PLAIN, CACHE_HIT, GROWN = "plain", "cache hit", "grown"
GROWTH = 10
PACKAGES = ("arrow-mapper", "pyarrow", "numpy", "datasets", "polars", "daft", "ray")


def _machine():
    versions = {"Python": platform.python_version()}
    for name in PACKAGES:
        versions.update((name, found.version) for found in importlib.metadata.distributions(name=name))
    memory_gib = round(psutil.virtual_memory().total / 2**30)
    return {"cores": len(os.sched_getaffinity(0)), "memory_gib": memory_gib, "versions": versions}


@dataclass
class Figures:
    """What was not measured is NaN, and so is every ratio made from it."""

    scale: float
    machine: dict = field(default_factory=_machine)
    runs: list = field(default_factory=list)

    @classmethod
    def read(cls, path):
        return cls(**json.loads(path.read_text()))

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)

    @property
    def workloads(self):
        return list(dict.fromkeys(run["workload"] for run in self.runs))

    @property
    def failures(self):
        return [run for run in self.runs if "error" in run]

    def values(self, key, workload, mode, case=PLAIN):
        runs = (run for run in self.runs if key in run and "error" not in run)
        return [
            run[key]
            for run in runs
            if (run["workload"], run["engine"], run["case"]) == (workload, mode, case)
        ]

    def fastest_mode(self, workload, engine, case=PLAIN):
        return min(
            modes(engine),
            key=lambda mode: statistics.median(self.values("seconds", workload, mode, case) or [math.inf]),
        )

    def seconds(self, workload, engine, case=PLAIN):
        return self._median("seconds", workload, engine, case)

    def megabytes(self, workload, engine, case=PLAIN):
        return self._median("peak_mb", workload, engine, case)

    def _median(self, key, workload, engine, case):
        mode = self.fastest_mode(workload, engine, case)
        return statistics.median(self.values(key, workload, mode, case) or [math.nan])
