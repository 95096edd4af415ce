"""Open data files of any supported format as one source."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..errors import InputError, SchemaError
from ..storage.paths import by_offset, each, is_remote
from ..values.kinds import FLOAT, INT, NULL, kind_of, schema_to_bytes
from . import ipc, parquet
from .fragment import Fragment, InputFile, unreadable_input
from .fragments import FragmentSource
from .huggingface import with_arrays
from .joined import join
from .names import TEXT_FORMATS, format_by_name
from .objects import check_unique
from .packed import PackedFile
from .settings import LoadSettings
from .source import Source
from .stamps import Stamp
from .text.convert import convert
from .views import Described, declare

_BY_MAGIC: dict[bytes, Callable[[Stamp], tuple[pa.Schema, InputFile]]] = {
    ipc.FILE_MAGIC: ipc.inspect_file,
    ipc.STREAM_MAGIC: ipc.inspect_stream,
    parquet.MAGIC: parquet.inspect,
}
_GIT_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class FileOptions:
    file_format: str | None = None
    declared: pa.Schema = field(default_factory=lambda: pa.schema([]))


@dataclass(frozen=True)
class _Opened:
    stamp: Stamp
    schema: pa.Schema
    fragment: Fragment
    text_format: str | None = None


def open_files(paths: Sequence[str], options: FileOptions, settings: LoadSettings) -> Source:
    # Text is converted one file at a time, under one progress bar.
    is_text = any((options.file_format or format_by_name(path)) in TEXT_FORMATS for path in paths)
    opened = each(
        lambda path: _open(path, options, settings), paths, remote=is_remote(paths[0]) and not is_text
    )
    opened = _agree_on_text(opened, options, settings)
    sources = []
    for _, group in groupby(opened, lambda one: schema_to_bytes(one.schema)):
        alike = list(group)
        source = FragmentSource(alike[0].schema, [one.fragment for one in alike], {})
        sources.append(declare(with_arrays(source), options.declared))
    description: dict[str, Any] = {
        "kind": "files",
        "files": [_describe(path, one) for path, one in zip(paths, opened, strict=True)],
    }
    if options.file_format:
        description["file_format"] = options.file_format
    if len(options.declared):
        description["schema"] = base64.b64encode(schema_to_bytes(options.declared)).decode()
    try:
        return Described(join(sources), description, [one.stamp.path for one in opened])
    except SchemaError as error:
        raise SchemaError(f"{error} Or declare a type for it with schema=.") from None


def _describe(path: str, opened: _Opened) -> dict[str, Any]:
    description = {**vars(opened.stamp), "rows": opened.fragment.rows}
    if opened.text_format and format_by_name(path) != format_by_name(opened.stamp.path):
        description["name"] = os.path.abspath(path)  # A link, whose own name gives the format.
    return description


def _open(path: str, options: FileOptions, settings: LoadSettings) -> _Opened:
    """A binary file is known by what it holds, not by its name: `datasets` calls its streams `.arrow`."""
    try:
        stamp = Stamp.of(path)
        if not is_remote(path) and not os.path.isfile(path):
            raise InputError(f"{path} is not a regular file. Save its contents to one.")
        with by_offset(path) as (read, _):
            head = read(64, 0)
        named_format = options.file_format or format_by_name(path)
        inspect = next((inspect for magic, inspect in _BY_MAGIC.items() if head.startswith(magic)), None)
        if (
            named_format in TEXT_FORMATS
            and not head.startswith(_GIT_LFS_POINTER)
            and not _is_binary(inspect, head)
        ):
            return _open_text(stamp, named_format, options.declared, settings)
        if inspect is None:
            raise InputError(f"{path} {_diagnose(head)}")
        schema, fragment = inspect(stamp)
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied. Check its permissions.") from None
    except (pa.ArrowException, OSError) as error:
        raise unreadable_input(path, error) from error
    check_unique(schema.names, path)
    is_packed = isinstance(fragment, parquet.ParquetFile) or getattr(fragment, "is_compressed", False)
    return _Opened(
        stamp,
        schema,
        PackedFile.of(fragment, settings.cache_dir) if is_packed or is_remote(path) else fragment,
    )


def _is_binary(inspect: object, head: bytes) -> bool:
    """A CSV header may well start with the letters of a magic number."""
    return inspect is not None and any(byte < 9 or 13 < byte < 32 for byte in head)


def _open_text(stamp: Stamp, text_format: str, declared: pa.Schema, settings: LoadSettings) -> _Opened:
    converted: Path = convert(stamp, text_format, declared, settings)
    return _Opened(stamp, *ipc.inspect_stream(Stamp.of(str(converted))), text_format)


def _agree_on_text(opened: list[_Opened], options: FileOptions, settings: LoadSettings) -> list[_Opened]:
    """A CSV column that is text in one file is text in all: `123` here may be `00123` there."""
    tables = [one for one in opened if one.text_format in ("csv", "tsv")]
    kinds: dict[str, set[str]] = {}
    for column in (column for one in tables for column in one.schema):
        kinds.setdefault(column.name, set()).add(kind_of(column.type))
    mixed = {
        name for name, found in kinds.items() if len(found - {NULL}) > 1 and found - {NULL} != {INT, FLOAT}
    }

    def reopen(one: _Opened) -> _Opened:
        wrong = [column.name for column in one.schema if column.name in mixed and column.type != pa.string()]
        if one.text_format not in ("csv", "tsv") or not wrong:
            return one
        declared = pa.schema([*options.declared, *((name, pa.string()) for name in wrong)])
        return _open_text(one.stamp, one.text_format, declared, settings)

    return list(map(reopen, opened))


def _diagnose(head: bytes) -> str:
    if not head:
        return "is empty. Write it again, or leave it out."
    if head.startswith(_GIT_LFS_POINTER):
        return "is a Git LFS pointer, not the data. Run `git lfs pull`."
    return (
        f"is not an Arrow or Parquet file: it starts with {head[:16]!r}. "
        "If it is text, pass file_format='csv', 'tsv' or 'json'."
    )
