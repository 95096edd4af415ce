"""One module an engine.

- `prepare(workload, rows, inputs)` writes the input in the format that suits the engine best.
- `run(workload, inputs, output, **options)` is what is timed. It returns the result's files.
- `setting()`, if there is one, is entered before the clock starts, and yields more options.
"""

import importlib
from dataclasses import dataclass, field

import psutil

CLUSTER_WORKLOADS = ("rows", "audio")


@dataclass(frozen=True)
class Engine:
    module: str
    options: dict = field(default_factory=dict)
    reaches_outward: bool = False
    only: tuple = ()
    """The workloads that it suits, if not all."""

    def load(self):
        networks = [name for name, link in psutil.net_if_stats().items() if link.isup]
        if self.reaches_outward and networks != ["lo"]:
            raise SystemExit("Ray and Daft reach outward by default. Run this under benchmarks/offline.")
        return importlib.import_module(f"{__name__}.{self.module}")


# What follows a colon is a mode of that engine. Its fastest mode counts.
ENGINES = {
    "floor": Engine("floor"),
    "mapper": Engine("mapper"),
    "mapper-one-worker": Engine("mapper", {"workers": 1}, only=("skew",)),
    "mapper-second-job": Engine("mapper_second_job"),
    "mapper-ray": Engine("mapper_ray", reaches_outward=True, only=CLUSTER_WORKLOADS),
    "datasets": Engine("datasets"),
    "polars": Engine("polars", only=("rows", "tokens", "skew", "tiny")),
    "daft:threads": Engine("daft", {"use_process": False}, reaches_outward=True),
    "daft:processes": Engine("daft", {"use_process": True}, reaches_outward=True),
    "ray-data:arrow": Engine("ray_data", {"from_parquet": False}, reaches_outward=True),
    "ray-data:parquet": Engine("ray_data", {"from_parquet": True}, reaches_outward=True),
}

# Those that stand side by side in the tables.
NAMES = {
    "floor": "floor",
    "mapper": "mapper",
    "mapper-second-job": "mapper, second job",
    "mapper-ray": "mapper on Ray",
    "datasets": "datasets",
    "polars": "Polars",
    "daft": "Daft",
    "ray-data": "Ray Data",
}
PEERS = ("datasets", "polars", "daft", "ray-data")


def modes(engine):
    return [name for name in ENGINES if name.partition(":")[0] == engine]


def suits(engine, workload):
    return all(workload in (ENGINES[mode].only or [workload]) for mode in modes(engine))
