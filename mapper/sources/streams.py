"""Write the Arrow streams that the cache holds."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from ..values.batches import compact, cut
from .source import PIECE_BYTES


def write_stream(sink: Any, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """In pieces small enough to be read one at a time."""
    with pa.ipc.new_stream(pa.PythonFile(sink, "w"), schema) as writer:
        for batch in batches:
            for piece in cut(batch, batch.num_rows, PIECE_BYTES):
                writer.write_batch(compact(piece))
