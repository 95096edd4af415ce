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
from ..values.kinds import FLOAT, INT, NULL, contains, kind_of, schema_to_bytes
from ..values.metadata import numbered_index, tagged_fields
from ..warning import warn
from .convert import convert
from .formats import arrow, npy, parquet
from .fragment import Fragment, InputFile
from .fragments import FragmentSource
from .huggingface import with_arrays
from .names import MEDIA_KINDS, TAR, TEXT_FORMATS, TXT, format_by_name, kind_by_name
from .objects import check_unique
from .options import FileOptions, LoadSettings
from .packed import PackedFile
from .partitions import Partition, typed
from .source import Source
from .views.added import Extended
from .views.columns import Described, declare, restored
from .views.joined import join

_BY_MAGIC: dict[bytes, Callable[[Stamp], tuple[pa.Schema, InputFile]]] = {
    arrow.FILE_MAGIC: arrow.inspect_file,
    arrow.STREAM_MAGIC: arrow.inspect_stream,
    parquet.MAGIC: parquet.inspect,
    npy.MAGIC: npy.inspect,
}
_CONVERTED = (*TEXT_FORMATS, TXT, TAR)
_GIT_LFS_POINTER = b"version https://git-lfs"


class _Opened(NamedTuple):
    stamp: Stamp
    schema: pa.Schema
    fragment: Fragment
    text_format: str | None = None


def open_files(
    paths: Sequence[str],
    options: FileOptions,
    settings: LoadSettings,
    partitions: Sequence[Partition] = (),
    adds_index: bool = True,
) -> Source:
    """`partitions` has one for each path, or is empty."""
    # Text is converted one file at a time, under one progress bar.
    is_text = any(options.format_of(path) in _CONVERTED for path in paths)
    each: Any = map if is_text else fs_of(paths[0]).each
    opened = list(each(lambda path: _open(path, options, settings), paths))
    opened = _agree_on_json(_agree_on_text(opened, options, settings), options, settings)
    _warn_of_strangers(opened)
    partitions = partitions or [{}] * len(paths)
    added = [
        _added_columns(one, values, adds_index)
        for one, values in zip(opened, typed(partitions, options.declared), strict=True)
    ]
    declared, sources = _with_far_times(options.declared, opened), []
    # A range counts the rows of one file, and so equals no other's here.
    keys = [
        (
            schema_to_bytes(one.schema),
            [id(one) if isinstance(value, range) else value for value in columns.values()],
        )
        for one, columns in zip(opened, added, strict=True)
    ]
    for _, group in groupby(range(len(opened)), keys.__getitem__):
        alike = list(group)
        source: Source = FragmentSource(opened[alike[0]].schema, [opened[i].fragment for i in alike], {})
        source = with_arrays(restored(source))
        sources.append(declare(Extended(source, added[alike[0]]) if added[alike[0]] else source, declared))
    files = list(map(_describe, paths, opened, partitions, added))
    description = {"kind": "files", "files": files, **options.describe()}
    try:
        return Described(join(sources), description, [one.stamp.path for one in opened])
    except SchemaError as error:
        raise SchemaError(f"{error} Or declare a type for it with schema=.") from None


def _added_columns(opened: _Opened, values: dict[str, pa.Scalar], adds_index: bool) -> dict[str, Any]:
    index = numbered_index(opened.schema, opened.fragment.rows) if adds_index else None
    columns = {**dict([index] if index else []), **values}
    return {name: one for name, one in columns.items() if name not in opened.schema.names}


def _has_far_times(opened: _Opened) -> bool:
    return isinstance(getattr(opened.fragment, "packed", None), parquet.MicrosecondParquetFile)


def _with_far_times(declared: pa.Schema, opened: list[_Opened]) -> pa.Schema:
    """Where one file needs microseconds, the others must not widen it to nanoseconds."""
    times = {
        field.name: field
        for one in filter(_has_far_times, opened)
        for field in one.schema
        if field.name not in declared.names and contains(field.type, pa.timestamp("us").equals)
    }
    return pa.schema([*declared, *times.values()], declared.metadata)


def _warn_of_strangers(opened: list[_Opened]) -> None:
    """A file of settings or statistics may lie among the data, under the same ending."""
    usual = set(max(opened, key=lambda one: one.fragment.rows).schema.names)
    strangers = [
        one
        for one in opened
        if 2 * len(usual.intersection(one.schema.names)) < min(len(usual), len(one.schema))
    ]
    if strangers:
        more = f", like {len(strangers) - 1:,} more," * (len(strangers) > 1)
        warn(
            f"{strangers[0].stamp.path}{more} has the columns {strangers[0].schema.names[:5]}, which are hardly those "
            "of the other files. Its rows are taken in; if it is not data, leave it out with a pattern."
        )


def _describe(path: str, opened: _Opened, partition: Partition, added: dict[str, Any]) -> dict[str, Any]:
    description = {**vars(opened.stamp), "rows": opened.fragment.rows}
    by_name = kind_by_name if opened.text_format in (TAR, TXT) else format_by_name
    if opened.text_format and by_name(path) != by_name(opened.stamp.path):
        description["name"] = os.path.abspath(path)  # A link, whose own name gives the format.
    # Each is left out where it says nothing, so that the stored jobs over such a file are still found.
    more = {
        "partition": [[name, text] for name, text in partition.items() if name in added],
        "has_index": any(isinstance(one, range) for one in added.values()),
        "has_far_times": _has_far_times(opened),
    }
    return description | {key: value for key, value in more.items() if value}


def _open(path: str, options: FileOptions, settings: LoadSettings) -> _Opened:
    """A binary file is known by what it holds, not by its name: `datasets` calls its streams `.arrow`."""
    try:
        stamp = stamp_of(path)
        with fs_of(path).by_offset(path) as (read, _):
            head = read(64, 0)
        named_format = options.format_of(path)
        inspect = next((inspect for magic, inspect in _BY_MAGIC.items() if head.startswith(magic)), None)
        # A CSV header may well start with the letters of a magic number.
        is_binary = (
            inspect is not None and named_format != TAR and any(byte < 9 or 13 < byte < 32 for byte in head)
        )
        if named_format in _CONVERTED and not head.startswith(_GIT_LFS_POINTER) and not is_binary:
            return _open_text(stamp, str(named_format), options, settings)
        if inspect is None:
            raise InputError(f"{path} {_diagnose(head, named_format)}")
        schema, fragment = inspect(stamp)
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied. Check its permissions.") from None
    except (pa.ArrowException, OSError) as error:
        raise unreadable_input(path, error) from error
    check_unique(schema.names, path)
    is_packed = isinstance(fragment, parquet.ParquetFile) or getattr(fragment, "is_compressed", False)
    is_packed = is_packed or not fs_of(path).can_map
    packed = PackedFile.of(fragment, settings.cache_dir) if is_packed else fragment
    if fragment.rows and not fs_of(path).gives_ranges(path):
        packed.unpack()
    return _Opened(stamp, schema, packed)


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


def _agree_on_json(opened: list[_Opened], options: FileOptions, settings: LoadSettings) -> list[_Opened]:
    """A field whose kind differs among JSON files is `Json` in all."""
    schemas = [one.schema for one in opened if one.text_format in ("json", "jsonl")]
    if all(schema.equals(schemas[0]) for schema in schemas):
        return opened
    from .text.mixed_kinds import Kinds

    kinds = Kinds()
    for schema in schemas:
        kinds.see_type(pa.struct(tagged_fields(schema).values()))
    if not (paths := tuple(kinds.mixed())):
        return opened
    agreed = dataclasses.replace(options, json_paths=paths)
    return [
        _open_text(one.stamp, one.text_format, agreed, settings)
        if one.text_format in ("json", "jsonl")
        else one
        for one in opened
    ]


def _diagnose(head: bytes, named_format: str | None) -> str:
    if not head:
        return "is empty. Write it again, or leave it out."
    if head.startswith(_GIT_LFS_POINTER):
        return "is a Git LFS pointer, not the data. Run `git lfs pull`."
    if named_format in MEDIA_KINDS:
        return f"is an {named_format} file, among files of other kinds. Load each kind on its own."
    return (
        f"is not an Arrow or Parquet file: it starts with {head[:16]!r}. "
        "If it is text, pass file_format='csv', 'tsv', 'json' or 'txt'; for its bytes, 'files'."
    )
