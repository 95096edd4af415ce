"""A folder's `metadata.csv`, `.jsonl` or `.parquet`, which gains a column for the media that it names.

A name is only ever looked up among the files listed in the table's own folder, so none leads out of it.
"""

import itertools
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ...errors import InputError
from ...fs.interface import AnyPath
from ...fs.paths import absolute
from ...messages import some_of
from ...values.buffers import list_parts, make_batch, make_list, validity
from ...values.features import field_for
from ...values.kinds import LIST, STRING, item_field, kind_of
from ...warning import warn
from ..loose import files_in
from ..names import MEDIA_KINDS, is_stray, kind_by_name
from ..pins import Listing, pinned, references_to
from ..source import Source
from ..views.columns import Projection
from ..views.rows import Selection
from .media import FEATURES

_NAMES_FILES = re.compile(r"(?:(.+)_)?file_name(s?)")


def _plain(name: str) -> str:
    """With a stray space, as Windows writes a path, or as macOS spells an accent, it is the same file."""
    return unicodedata.normalize("NFC", posixpath.normpath(name.strip().replace("\\", "/")))


class _Folder:
    def __init__(self, table_path: AnyPath) -> None:
        self.table_path, folder = table_path, absolute(table_path).parent
        self._prefix = posixpath.join(str(folder), "")
        self.files = {
            self._prefix + name: one
            for name, one in files_in(folder).items()
            if kind_by_name(name) in MEDIA_KINDS
        }
        self._respelt = {_plain(path): path for path in self.files if not path.isascii()}

    def find(self, name: str) -> str | None:
        if self._prefix + name in self.files:
            return self._prefix + name
        path = posixpath.join(self._prefix, _plain(name))
        return path if path in self.files else self._respelt.get(_plain(path))


def _names_in(column: pa.Array) -> list[Any]:
    return list((list_parts(column)[1] if kind_of(column.type) == LIST else column).to_pylist())


class _Table(NamedTuple):
    """One file's rows."""

    folder: _Folder
    rows: Source

    def names(self, column: str) -> Iterator[pa.Array]:
        own = Projection(self.rows, {column: column})
        return (batch.column(0) for batch in own.batches(0, own.rows))


def media_of(table: Source, paths: Sequence[AnyPath], wanted: str | None) -> list[Listing]:
    """A column for each one of `table` that names images or audio. The table is of these files, end to end."""
    ends = itertools.accumulate((file["rows"] for file in table.describe()["files"]), initial=0)
    tables = [
        _Table(_Folder(path), Selection(table, range(*span)))
        for path, span in zip(paths, itertools.pairwise(ends), strict=True)
    ]
    named: set[str] = set()
    indexes = []
    for field in table.schema:
        values = item_field(field.type).type if kind_of(field.type) == LIST else field.type
        found = _NAMES_FILES.fullmatch(field.name) if kind_of(values) == STRING else None
        if found and (kind := _kind_named(tables, field.name, wanted, named)):
            column = found[1] or kind + found[2]
            indexes.append(_index(tables, field, column + "_file" * (column in table.schema.names), kind))
    for folder, _ in tables:
        if left_out := sorted(one for one in folder.files if one not in named and not is_stray(one)):
            cause = "has no `file_name` for that. To load media without their metadata, give a pattern"
            warn(f"left out {some_of(left_out)}: {folder.table_path} {cause}.")
    return indexes


def _kind_named(tables: list[_Table], column: str, wanted: str | None, named: set[str]) -> str | None:
    """Also adds to `named`, and reports the names that are no file here."""
    kinds: set[str | None] = set()
    for table in tables:
        missing = []
        for name in filter(None, itertools.chain.from_iterable(map(_names_in, table.names(column)))):
            if path := table.folder.find(name):
                named.add(path)
                kinds.add(kind_by_name(path))
            else:
                missing.append(name)
        if len(kinds) > 1 and not wanted:
            raise InputError(
                f"{table.folder.table_path} names both images and audio in the column {column!r}. Give each kind "
                "a column, such as `image_file_name`, or name the table itself to load it alone."
            )
        if missing and (kinds or any(kind_by_name(name) in MEDIA_KINDS for name in missing)):
            outcome = (
                "Such a row has None in place of its file" if kinds else "Check the names, or fetch the files"
            )
            warn(f"{table.folder.table_path} names {some_of(missing)}, which its folder lacks. {outcome}.")
    return wanted if len(kinds) > 1 else next(iter(kinds), None)


def _index(tables: list[_Table], names: pa.Field, column: str, kind: str) -> Listing:
    media, is_list = field_for("item", FEATURES[kind]), kind_of(names.type) == LIST
    schema = pa.schema([(column, pa.list_(media) if is_list else media.type)])

    def batch_of(folder: _Folder, own: pa.Array) -> pa.RecordBatch:
        paths = [folder.find(name) if name else None for name in _names_in(own)]
        found = iter(pinned([path for path in paths if path], folder.files))
        array = references_to([next(found) if path else None for path in paths], media.type)
        array = make_list(schema[0].type, list_parts(own)[0], array, validity(own)) if is_list else array
        return make_batch(schema, len(own), [array])

    return schema, (batch_of(one.folder, own) for one in tables for own in one.names(names.name))
