"""One engine on one workload, in a process of its own. Prints the seconds and a checksum of the result."""

import importlib
import json
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .workloads import WORKLOADS

FINISHED_MARK = "finished"


def _leaves(array):
    if isinstance(array, pa.ExtensionArray):
        return _leaves(array.storage)
    if pa.types.is_struct(array.type):
        return [leaf for child in array.flatten() for leaf in _leaves(child)]
    return _leaves(array.flatten()) if array.type.num_fields else [array]


def checksum(paths):
    """Of every number and text length. The same for any row order, width of integer or sort of list."""
    totals = {}
    for path in paths:
        source = pa.memory_map(str(path))
        is_file = source.read_at(6, 0) == b"ARROW1"
        for batch in (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all().to_batches():
            for name, column in zip(batch.schema.names, batch.columns, strict=True):
                for leaf in _leaves(column):
                    numbers = pc.binary_length(leaf) if pa.types.is_string(leaf.type) else leaf
                    bits = numbers.to_numpy().astype(np.float64).view(np.uint64)
                    totals[name] = (totals.get(name, 0) + int((bits ^ (bits >> 29)).sum())) % 2**64
    return zlib.crc32(json.dumps(totals, sort_keys=True).encode())


def main(engine_name, workload_name, inputs, output):
    engine = importlib.import_module(f"{__package__}.engines.{engine_name}")
    started = time.perf_counter()
    paths = engine.run(WORKLOADS[workload_name], Path(inputs), Path(output))
    seconds = time.perf_counter() - started
    (Path(output).parent / FINISHED_MARK).touch()  # The memory of the check below must not count.
    time.sleep(0.1)
    print(json.dumps({"seconds": seconds, "checksum": checksum(paths)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
