"""A script that knows only `datasets`: map one workload, make the result durable, and leave the figures."""

import json
import sys
import time
from pathlib import Path

from .check import checksum_of
from .engines.common import WORKERS, sync
from .engines.datasets import STREAM, opened
from .once import FIGURES_FILE, FINISHED_MARK
from .workloads import WORKLOADS


def main(name, folder):
    workload, folder, began_at = WORKLOADS[name], Path(folder), time.time()
    dataset = opened(workload, folder / "output" / STREAM)
    result = dataset.map(workload.fn, batched=workload.batched, num_proc=WORKERS)
    sync([Path(entry["filename"]) for entry in result.cache_files])
    figures = {"seconds": time.time() - began_at, "ended_at": time.time()}
    (folder / FINISHED_MARK).touch()
    time.sleep(0.1)
    figures["checksum"] = checksum_of(result.data.to_batches())
    (folder / FIGURES_FILE).write_text(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
