"""Write rows as Parquet: one file, or as many as it takes to stay under a size."""

import dataclasses
import functools
import math
import secrets
import sys
from collections.abc import Callable, Iterator
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa

from ..errors import SchemaError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, parse_path
from ..sources.source import Source
from ..stored import stored
from ..values.batches import in_groups
from ..values.buffers import from_bytes, from_numbers, make_batch
from ..values.embedding import Warn, exported, exported_schema
from ..values.features import has_feature
from ..values.metadata import as_hugging_face, features_of, tagged_fields, with_features
from ..values.portable import NeedsPlainer, portable_schema, to_portable
from ..warning import warn

T = TypeVar("T")

ROW_GROUP_BYTES, MIN_ROW_GROUP_BYTES = 32 << 20, 64 << 10
GROUPS_A_FILE = 8
"""At least, so that a file can end near its limit."""
FULL = 0.98
"""Of a limit: what is left is for the footer, and for a guess that was a little out."""
SAMPLES, SAMPLE_BYTES = 8, 4 << 20
MARK_KEY = b"mapper.export"
FILES_SCHEMA = pa.schema([("name", pa.string()), ("size", pa.int64())])


@dataclasses.dataclass(frozen=True)
class Style:
    """What all the files of an export have in common."""

    compression: str
    plainer: tuple[str, ...] = ()
    """The columns that need their plainer form."""
    mark: str = ""
    """For the footer. It tells which rows, and which arguments, a file is of."""


def in_a_form_that_fits(write: Callable[[Style], T], style: Style) -> T:
    """Only its values show that a column needs a plainer form, so writing may have to begin again."""
    while True:
        try:
            return write(style)
        except NeedsPlainer as refusal:
            if refusal.column in style.plainer:
                raise
            style = dataclasses.replace(style, plainer=(*style.plainer, refusal.column))
        except pa.ArrowNotImplementedError as error:
            raise SchemaError(
                f"Parquet cannot hold these rows: {error}. Use save(path), or remove that column."
            ) from None


def _with_features(schema: pa.Schema) -> pa.Schema:
    """`datasets` does not know our tags."""
    ours = {
        name: as_hugging_face(field) for name, field in tagged_fields(schema).items() if has_feature(field)
    }
    return with_features(schema, {**ours, **features_of(schema)})


def _write(source: Source, file: IO[bytes], style: Style, warn: Warn, limit: float, group_bytes: int) -> int:
    """Stops before the row group that seems likely to pass `limit` bytes. Returns how many rows it wrote."""
    import pyarrow.parquet as pq

    schema = _with_features(portable_schema(exported_schema(source.schema), style.plainer))
    batches = (
        make_batch(schema, rows.num_rows, [to_portable(rows[field.name], field) for field in schema])
        for rows in exported(source.batches(0, source.rows), source.schema, warn)
    )
    rows = raw_bytes = 0
    with pq.ParquetWriter(file, schema, compression=style.compression) as writer:
        for group in (
            in_groups(batches, sys.maxsize, group_bytes)
            if source.rows
            else [pa.Table.from_batches([], schema)]
        ):
            size = group.nbytes + 1 if limit < math.inf else 1
            if rows and file.tell() * (1 + size / raw_bytes) > limit:
                break
            writer.write_table(group)
            rows, raw_bytes = rows + group.num_rows, raw_bytes + size
        if style.mark:
            writer.add_key_value_metadata({MARK_KEY: style.mark})
    return rows


def write_file(
    source: Source, path: AnyPath, style: Style, limit: float = math.inf, warn: Warn | None = None
) -> tuple[int, int]:
    """Returns its rows and its size. It takes the place of `path` only when whole."""
    scratch, group_bytes = path.parent / f".{secrets.token_hex(8)}", _group_bytes(limit)
    with fs_of(path).replacing(path, durable=True, scratch=scratch) as file:
        rows = _write(source, file, style, warn or _warn_once(), limit * FULL, group_bytes)
        return rows, file.tell()


def _warn_once() -> Warn:
    return functools.cache(warn)


def _group_bytes(limit: float) -> int:
    return int(min(max(limit / GROUPS_A_FILE, MIN_ROW_GROUP_BYTES), ROW_GROUP_BYTES))


def measured(source: Source, style: Style, limit: int) -> tuple[int, float]:
    """The bytes of a file with no rows, and about those of a row, from samples spread over them."""

    group_bytes = min(_group_bytes(limit), SAMPLE_BYTES)

    def sample(start: int, stop: int) -> tuple[int, int]:
        sink = pa.MockOutputStream()
        return _write(source.window(start, stop), sink, style, lambda _: None, 0, group_bytes), sink.size()

    count = min(SAMPLES, 1 + source.size // group_bytes, source.rows)
    edges, empty_bytes = [source.rows * part // max(count, 1) for part in range(count + 1)], sample(0, 0)[1]
    return empty_bytes, sum(
        (size - empty_bytes) / rows / count for rows, size in map(sample, edges, edges[1:])
    )


@stored
def write_parquet(
    window: Source, first_row: int, folder: str, limit: int, style: tuple[str, tuple[str, ...], str]
) -> Iterator[pa.RecordBatch]:
    """Gives the names and sizes of the files, in order. Usually there is one. Only one row can pass the limit."""
    done, warn_once = 0, _warn_once()
    while done < window.rows:
        path, wanted = parse_path(folder) / f"{first_row + done}-{secrets.token_hex(6)}", window.rows - done
        while True:
            rows, size = write_file(window.window(done, done + wanted), path, Style(*style), limit, warn_once)
            if size <= limit or rows == 1:
                break
            wanted = max(int(rows * limit * FULL / size), 1)
        done += rows
        name = from_bytes(pa.string(), np.array([len(path.name)]), path.name.encode())
        yield pa.RecordBatch.from_arrays([name, from_numbers(np.array([size]))], schema=FILES_SCHEMA)
