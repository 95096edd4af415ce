"""Any files: a row for each, whose bytes are read on first touch."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...fs.references import Reference
from ...values.buffers import from_numbers, make_batch
from ...values.leaves import strings
from ...values.media import FILE_TYPE
from ..loose import Loose
from ..pins import Listing, in_runs, pinned, references_to

SCHEMA = pa.schema([("path", pa.string()), ("size", pa.int64()), ("bytes", FILE_TYPE)])


def rows_of(loose: Loose) -> Listing:
    def batches() -> Iterator[pa.RecordBatch]:
        for paths in in_runs(loose.files):
            found = list(map(Reference.parse, texts := pinned(paths, loose.files)))
            names, sizes = [one.name for one in found], np.array([one.size for one in found], np.int64)
            columns = [strings(names, False), from_numbers(sizes), references_to(texts, FILE_TYPE)]
            yield make_batch(SCHEMA, len(paths), columns)

    return SCHEMA, batches()
