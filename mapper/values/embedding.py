"""Put the bytes of images that are only paths into their rows, for a result that must stand alone."""

from collections.abc import Callable, Iterator

import pyarrow as pa

from .buffers import make_batch, make_struct, validity
from .conform import rebuild
from .kinds import IMAGE, has_media, kind_of
from .metadata import tagged_fields
from .place import Place

ROWS_AT_ONCE = 16


class _HasPaths(Exception):
    pass


def embedded(batch: pa.RecordBatch, warn: Callable[[str], None]) -> Iterator[pa.RecordBatch]:
    """In small pieces, since a row's size is not known beforehand."""
    types = {name: field.type for name, field in tagged_fields(batch.schema).items() if has_media(field.type)}

    def rebuilt(rows: pa.RecordBatch, on_paths: Callable[[pa.Array, str], pa.Array]) -> pa.RecordBatch:
        def column(name: str) -> pa.Array:
            def leaf(array: pa.Array, source: pa.DataType, _: pa.DataType) -> pa.Array | None:
                if kind_of(source) != IMAGE:
                    return None if has_media(source) else array
                has_paths = (
                    dict(zip(source.names, array.flatten(), strict=True))["bytes"].null_count
                    > array.null_count
                )
                return on_paths(array, name) if has_paths else array

            return rebuild(rows[name], types[name], rows[name].type, leaf, Place(name))

        columns = [column(name) if name in types else rows[name] for name in rows.schema.names]
        return make_batch(rows.schema, rows.num_rows, columns)

    def signal(*_: object) -> pa.Array:
        raise _HasPaths

    def with_bytes(images: pa.Array, name: str) -> pa.Array:
        children = dict(zip(images.type.names, images.flatten(), strict=True))
        pairs = zip(children["bytes"].to_pylist(), children["path"].to_pylist(), strict=True)
        data = [_contents(path, name, warn) if one is None and path else one for one, path in pairs]
        children["bytes"] = pa.array(data, children["bytes"].type)
        return make_struct(images.type, len(images), list(children.values()), validity(images))

    try:
        if types:
            rebuilt(batch, signal)
    except _HasPaths:
        for start in range(0, batch.num_rows, ROWS_AT_ONCE):
            yield rebuilt(batch.slice(start, ROWS_AT_ONCE), with_bytes)
    else:
        yield batch


def _contents(path: str, column: str, warn: Callable[[str], None]) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (OSError, ValueError):
        warn(f"some image files of column {column!r} cannot be read, so their rows hold only their paths.")
        return None
