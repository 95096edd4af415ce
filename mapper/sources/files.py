"""Open data files of any supported format as one source."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from ..errors import InputError, SchemaError
from ..fs.errors import unreadable_input
from ..fs.interface import Stamp
from ..fs.paths import fs_of, stamp_of
from ..values.kinds import FLOAT, INT, NULL, kind_of, schema_to_bytes
from .convert import convert
from .formats import arrow, parquet
from .fragment import Fragment, InputFile
from .fragments import FragmentSource
from .huggingface import with_arrays
from .names import TEXT_FORMATS, format_by_name
from .objects import check_unique
from .options import FileOptions, LoadSettings
from .packed import PackedFile
from .source import Source
from .views.columns import Described, declare
from .views.joined import join

_BY_MAGIC: dict[bytes, Callable[[Stamp], tuple[pa.Schema, InputFile]]] = {
    arrow.FILE_MAGIC: arrow.inspect_file,
    arrow.STREAM_MAGIC: arrow.inspect_stream,
    parquet.MAGIC: parquet.inspect,
}
_GIT_LFS_POINTER = b"version https://git-lfs"


class _Opened(NamedTuple):
    stamp: Stamp
    schema: pa.Schema
    fragment: Fragment
    text_format: str | None = None


def open_files(paths: Sequence[str], options: FileOptions, settings: LoadSettings) -> Source:
    # Text is converted one file at a time, under one progress bar.
    is_text = any(options.format_of(path) in TEXT_FORMATS for path in paths)
    each: Any = map if is_text else fs_of(paths[0]).each
    opened = list(each(lambda path: _open(path, options, settings), paths))
    opened = _agree_on_text(opened, options, settings)
    sources = []
    for _, group in groupby(opened, lambda one: schema_to_bytes(one.schema)):
        alike = list(group)
        source = FragmentSource(alike[0].schema, [one.fragment for one in alike], {})
        sources.append(declare(with_arrays(source), options.declared))
    files = [_describe(path, one) for path, one in zip(paths, opened, strict=True)]
    description = {"kind": "files", "files": files, **options.describe()}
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
        stamp = stamp_of(path)
        with fs_of(path).by_offset(path) as (read, _):
            head = read(64, 0)
        named_format = options.format_of(path)
        inspect = next((inspect for magic, inspect in _BY_MAGIC.items() if head.startswith(magic)), None)
        # A CSV header may well start with the letters of a magic number.
        is_binary = inspect is not None and any(byte < 9 or 13 < byte < 32 for byte in head)
        if named_format in TEXT_FORMATS and not head.startswith(_GIT_LFS_POINTER) and not is_binary:
            return _open_text(stamp, named_format, options, settings)
        if inspect is None:
            raise InputError(f"{path} {_diagnose(head)}")
        schema, fragment = inspect(stamp)
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied. Check its permissions.") from None
    except (pa.ArrowException, OSError) as error:
        raise unreadable_input(path, error) from error
    check_unique(schema.names, path)
    is_packed = isinstance(fragment, parquet.ParquetFile) or getattr(fragment, "is_compressed", False)
    is_packed = is_packed or not fs_of(path).can_map
    return _Opened(stamp, schema, PackedFile.of(fragment, settings.cache_dir) if is_packed else fragment)


def _open_text(stamp: Stamp, text_format: str, options: FileOptions, settings: LoadSettings) -> _Opened:
    converted = convert(stamp, text_format, options, settings)
    return _Opened(stamp, *arrow.inspect_stream(stamp_of(converted)), text_format)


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
        return _open_text(
            one.stamp, one.text_format, dataclasses.replace(options, declared=declared), settings
        )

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
