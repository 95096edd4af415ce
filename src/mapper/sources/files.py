"""Open data files of any supported format as one source."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import pyarrow as pa

from ..errors import InputError
from ..values.metadata import features_of
from . import ipc, parquet
from .fragment import InputFile, Stamp, unreadable_input
from .fragments import FragmentSource
from .objects import check_unique
from .source import Source

Inspect = Callable[[Stamp], tuple[pa.Schema, InputFile]]
_BY_MAGIC: dict[bytes, Inspect] = {
    ipc.FILE_MAGIC: ipc.inspect_file,
    ipc.STREAM_MAGIC: ipc.inspect_stream,
    parquet.MAGIC: parquet.inspect,
}
_GIT_LFS_POINTER = b"version https://git-lfs"


def open_files(paths: Sequence[str]) -> Source:
    schemas, fragments = zip(*map(_inspect, paths), strict=True)
    for path, schema in zip(paths, schemas, strict=True):
        if not schema.equals(schemas[0]) or features_of(schema) != features_of(schemas[0]):
            raise InputError(f"{path} and {paths[0]} have different schemas. Load them separately.")
    description = {"kind": "files", "files": [fragment.describe() for fragment in fragments]}
    return FragmentSource(schemas[0], fragments, description)


def _inspect(path: str) -> tuple[pa.Schema, InputFile]:
    """By what the file holds, not by its name: `datasets` calls its streams `.arrow`."""
    try:
        stamp = Stamp.of(path)
        if not os.path.isfile(path):
            raise InputError(f"{path} is not a regular file. Save its contents to one.")
        with open(path, "rb") as file:
            head = file.read(64)
        inspect = next((inspect for magic, inspect in _BY_MAGIC.items() if head.startswith(magic)), None)
        if inspect is None:
            raise InputError(f"{path} {_diagnose(head)}")
        schema, fragment = inspect(stamp)
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied. Check its permissions.") from None
    except (pa.ArrowException, OSError) as error:
        raise unreadable_input(path, error) from error
    check_unique(schema.names, path)
    return schema, fragment


def _diagnose(head: bytes) -> str:
    if not head:
        return "is empty. Write it again, or leave it out."
    if head.startswith(_GIT_LFS_POINTER):
        return "is a Git LFS pointer, not the data. Run `git lfs pull`."
    return f"is not an Arrow or Parquet file: it starts with {head[:16]!r}."
