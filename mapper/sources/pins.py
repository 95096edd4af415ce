"""Columns of references to listed files."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from ..errors import InputError
from ..fs.paths import fs_of
from ..fs.references import to_file
from ..values.buffers import make_struct, nulls, spread
from ..values.leaves import strings

Listing = tuple[pa.Schema, Iterator[pa.RecordBatch]]
RUN_FILES = 8192


def in_runs(paths: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(paths)
    while run := list(itertools.islice(remaining, RUN_FILES)):
        yield run


def pinned(paths: Sequence[str], versions: Mapping[str, str | None]) -> list[str]:
    """A reference to each file as it is now, or as its listing gave it."""
    try:
        return [to_file(path, versions[path] or fs_of(path).version_of(path)) for path in paths]
    except OSError as error:
        raise InputError(
            f"cannot read {error.filename}: {error.strerror}. If it is a link, fetch what it points to, or remove it."
        ) from None


def references_to(texts: Sequence[str | None], type_: pa.DataType) -> pa.Array:
    present = [text for text in texts if text is not None]
    array = make_struct(type_, len(present), [nulls(len(present), pa.binary()), strings(present, False)])
    return (
        array if len(present) == len(texts) else spread(array, np.array([one is not None for one in texts]))
    )
