"""A checksum that is the same for every engine's right result."""

import json
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

PARQUET_ROWS_A_BATCH = 1000


def _batches(path):
    if path.suffix == ".parquet":
        import pyarrow.parquet as pq  # Here, so that it adds to no engine's memory.

        return pq.ParquetFile(path).iter_batches(PARQUET_ROWS_A_BATCH)
    source = pa.memory_map(str(path))
    is_file = source.read_at(6, 0) == b"ARROW1"
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source).read_all().to_batches()


def _leaves(array):
    if isinstance(array, pa.ExtensionArray):
        return _leaves(array.storage)
    if pa.types.is_struct(array.type):
        return [leaf for child in array.flatten() for leaf in _leaves(child)]
    return _leaves(array.flatten()) if array.type.num_fields else [array]


def checksum(paths):
    return checksum_of(batch for path in paths for batch in _batches(path))


def checksum_of(batches):
    """Of every number and text length. The same for any row order, width of integer or sort of list."""
    totals = {}
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            for leaf in _leaves(column):
                is_text = leaf.type in (pa.string(), pa.large_string(), pa.string_view())
                numbers = pc.binary_length(leaf.cast(pa.large_string())) if is_text else leaf
                bits = numbers.to_numpy().astype(np.float64).view(np.uint64)
                totals[name] = (totals.get(name, 0) + int((bits ^ (bits >> 29)).sum())) % 2**64
    return zlib.crc32(json.dumps(totals, sort_keys=True).encode())
