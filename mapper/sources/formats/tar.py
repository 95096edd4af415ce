"""Tars in the WebDataset layout: the members that share a name up to its first dot are a row.

Small values are decoded into an index. Of a plain tar, media and other files are references into it.
Nothing is ever extracted under a member's name.
"""

import contextlib
import functools
import io
import json
import os
import posixpath
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from ...errors import InputError, MapperError, SchemaError
from ...extras import needed
from ...fs import references
from ...fs.errors import unreadable_input
from ...fs.interface import Stamp
from ...fs.paths import fs_of
from ...messages import some_of
from ...values.audio import StoredAudio
from ...values.features import Json, field_for
from ...values.images import StoredImage
from ...values.kinds import BYTES, STRING, kind_of
from ...values.media import StoredFile
from ..compression import DAMAGE, unpacked
from ..drafts import RowDrafter, StartOver
from ..names import AUDIO, IMAGE, is_junk, is_passed_folder, is_readme, kind_by_name, without_compression
from ..options import FileOptions

KEY = "__key__"
MAX_ENDINGS = 500
_BLOCK_BYTES = 1 << 20
_TEXT_ENDINGS = ("txt", "text", "transcript")
_JSON_ENDINGS = ("json", "jsn")
_MEDIA: dict[str | None, Any] = {IMAGE: StoredImage, AUDIO: StoredAudio}


def _tensors_in(data: bytes) -> Any:
    """Before torch 2.6, which brought `accelerator`, a file could run code despite `weights_only`."""
    return needed("torch", "a .pth member", has="accelerator").load(
        io.BytesIO(data), "cpu", weights_only=True
    )


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(("cls", "cls2", "index", "inx", "id"), int),
    **dict.fromkeys(_JSON_ENDINGS, json.loads),
    **dict.fromkeys(("mp", "msg"), lambda data: needed("msgpack", "a .msg member").unpackb(data)),
    "npy": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
    "npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
    "pth": _tensors_in,
}

Member = tuple[str, str, tarfile.TarInfo]
"""Its key, its column, and where its bytes are."""


def _ending(column: str) -> str:
    return without_compression(f".{column.lower()}").rpartition(".")[2]


class TarReader(RowDrafter):
    def __init__(self, stamp: Stamp, options: FileOptions, scratch_folder: str) -> None:
        super().__init__(self._read, options.declared)
        self._stamp, self._scratch_folder = stamp, scratch_folder
        self._text = functools.partial(bytes.decode, encoding=options.encoding or "utf-8-sig")
        self._is_scattered = False
        self._json_columns: set[str] = set()
        self._mixed: list[str] = []
        self.bytes_read = 0

    @property
    def warnings(self) -> list[str]:
        notes = [*self._mixed, *(f"{some_of(names)}: {cause}" for cause, names in self._notes.items())]
        return [f"{self._stamp.path}: {note}" for note in notes]

    def _note(self, name: str, cause: str) -> None:
        self._notes.setdefault(cause, []).append(name)

    def drafts(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from super().drafts()
        except SchemaError as error:
            if not (columns := sorted(self._json_columns - set(self.declared.names))):
                raise SchemaError(f"in {self._stamp.path}, {error}") from None
            self.declared = pa.schema([*self.declared, *(field_for(name, Json()) for name in columns)])
            self._mixed.append(f"the values of {columns} have no one type, and are read as mapper.Json().")
            raise StartOver from None

    def _read(self) -> Iterator[dict[str, Any]]:
        self._notes: dict[str, list[str]] = {}
        try:
            with self._plain() as (file, self._is_in_place), tarfile.open(fileobj=file, mode="r:") as tar:
                self._tar, size = tar, file.seek(0, os.SEEK_END)
                for row in self._rows_of(self._members()):
                    self.bytes_read = self._stamp.size * tar.offset // size
                    yield row
                self._check_end(file, tar.offset)
        except (OSError, RuntimeError, tarfile.TarError, *DAMAGE) as error:
            raise unreadable_input(self._stamp.path, error) from error

    @contextlib.contextmanager
    def _plain(self) -> Iterator[tuple[IO[bytes], bool]]:
        """Also whether it is the tar itself, to which rows can refer."""
        path = self._stamp.path
        with fs_of(path).open(path) as raw:
            if (file := unpacked(raw)) is raw:
                yield raw, fs_of(path).gives_ranges(path)
                return
            with tempfile.TemporaryFile(dir=self._scratch_folder) as copy:
                shutil.copyfileobj(file, copy, _BLOCK_BYTES)
                copy.seek(0)
                yield copy, False

    def _check_end(self, file: IO[bytes], offset: int) -> None:
        """`tarfile` takes a damaged or missing header for the end."""
        file.seek(offset)
        if len(block := file.read(_BLOCK_BYTES)) < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("it has no end marker")
        while block:
            if block.strip(b"\0"):
                raise tarfile.ReadError(
                    f"it is damaged at byte {offset:,}, or several tars have been joined there"
                )
            block = file.read(_BLOCK_BYTES)

    def _members(self) -> Iterator[Member]:
        # Hard links may point to any earlier member, so those are remembered only in a tar that proves to need it.
        by_name: dict[str, tarfile.TarInfo] = {}
        columns: set[str] = set()
        while (info := self._tar.next()) is not None:
            self._tar.members.clear()  # type: ignore[attr-defined]
            if info.islnk() and not self._is_scattered:
                self._start_over_in_memory()
            target = by_name.get(posixpath.normpath(info.linkname)) if info.islnk() else info
            if self._is_scattered and target:
                by_name[posixpath.normpath(info.name)] = target
            *folders, base = (name := references.as_text(info.name).lstrip("/")).split("/")
            stem, _, column = base.partition(".")
            is_stray = is_junk(base) or is_readme(base) or base.startswith("__")
            if info.isdir() or is_stray or any(is_passed_folder(one) for one in folders if one.strip(".")):
                continue
            if ".." in folders:
                self._note(name, "left out, since such a name leads out of the tar.")
            elif target is None or not target.isfile():
                self._note(name, "left out, as a link or a device. Make the tar with --dereference.")
            elif not column or column == KEY:
                self._note(name, "left out, since the name has no ending to make a column of.")
            elif len(columns := columns if column in columns else {*columns, column}) > MAX_ENDINGS:
                raise InputError(
                    f"{self._stamp.path} is no WebDataset: its names have over {MAX_ENDINGS} different endings after "
                    f"their first dot, such as {column!r}. Unpack it, and load the folder."
                )
            else:
                yield "/".join([*folders, stem]), column, target

    def _start_over_in_memory(self) -> None:
        self._is_scattered = True
        raise StartOver

    def _rows_of(self, members: Iterator[Member]) -> Iterator[dict[str, Any]]:
        if self._is_scattered:  # As `tar` leaves a folder's files unless it is told to sort them.
            members = _gathered(members)
        row: dict[str, Any] = {}
        columns_by_key: dict[str, tuple[str, ...]] = {}
        shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        for key, column, info in members:
            earlier = columns_by_key.get(key, ())
            if key != row.get(KEY) or column in row:
                if earlier and column not in earlier and not self._is_scattered:
                    self._start_over_in_memory()
                if earlier:
                    self._note(f"{key}.{column}", "the name comes again, and starts another row.")
                yield from filter(None, [row])
                row = {KEY: key}
            row[column] = self._value(f"{key}.{column}", column, info)
            columns_by_key[key] = shared.setdefault(columns := tuple(row), columns)
        yield from filter(None, [row])

    def _value(self, name: str, column: str, info: tarfile.TarInfo) -> Any:
        ending = _ending(column)
        declared = kind_of(self.declared.field(column).type) if column in self.declared.names else None
        decode = self._text if ending in _TEXT_ENDINGS or declared == STRING else _DECODERS.get(ending)
        decode = None if declared == BYTES else decode
        make = _MEDIA.get(kind_by_name(f"_.{ending}"), StoredFile)
        is_packed = not column.lower().endswith(ending) and declared != BYTES
        if self._is_in_place and not (decode or is_packed or info.issparse()):
            return make(
                None,
                references.to_part(name, self._stamp.path, self._stamp.version, info.offset_data, info.size),
            )
        if info.size > references.MAX_BYTES:
            raise InputError(
                f"{name} in {self._stamp.path} is too large for a row. Unpack the tar, or take it out."
            )
        data = self._tar.extractfile(info).read()  # type: ignore[union-attr]
        try:
            data = _within_limit(unpacked(io.BytesIO(data))) if is_packed else data
            if ending in _JSON_ENDINGS:
                self._json_columns.add(column)
            return decode(data) if decode else make(data, name)
        except (MapperError, MemoryError):
            raise
        except Exception:
            self._note(
                name,
                f"cannot be decoded, and so is None. For the bytes, pass schema={{{column!r}: pa.binary()}}.",
            )
            return None


def _within_limit(file: IO[bytes]) -> bytes:
    data = bytearray()
    while block := file.read(_BLOCK_BYTES):
        data += block
        if len(data) > references.MAX_BYTES:
            raise ValueError("it is too large")
    return bytes(data)


def _gathered(members: Iterator[Member]) -> Iterator[Member]:
    by_key: dict[str, list[Member]] = {}
    for member in members:
        by_key.setdefault(member[0], []).append(member)
    for own in by_key.values():
        yield from own
