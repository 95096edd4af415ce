"""Images or audio: a row for each file, with its folder's name as a label. No file is opened."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...values.buffers import from_numbers, make_batch
from ...values.features import Audio, Image, field_for, labelled
from ..loose import Loose, label_of
from ..names import AUDIO, IMAGE
from ..pins import Listing, in_runs, pinned, references_to

FEATURES: dict[str, Any] = {IMAGE: Image(), AUDIO: Audio()}


def rows_of(loose: Loose) -> Listing:
    media = field_for(loose.kind, FEATURES[loose.kind])
    schema = pa.schema([media, *[labelled(pa.field("label", pa.int64()), loose.labels)] * bool(loose.labels)])
    numbers = {name: number for number, name in enumerate(loose.labels)}

    def labels_of(paths: Sequence[str]) -> pa.Array:
        return from_numbers(np.array([numbers[label_of(path)] for path in paths], np.int64))

    def batches() -> Iterator[pa.RecordBatch]:
        for paths in in_runs(loose.files):
            columns = [references_to(pinned(paths, loose.files), media.type)]
            yield make_batch(schema, len(paths), columns + ([labels_of(paths)] if numbers else []))

    return schema, batches()
