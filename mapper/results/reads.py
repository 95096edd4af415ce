"""The record of the files that some rows depend on.

A document holds a reference to it: the record itself if that is short, or else its hash, which names a file.
Segments that read the same files therefore share one.
"""

import base64
import errno
import json
import os
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from ..fs.marks import Mark
from .layout import Layout

FILE_NAME = re.compile(r"[0-9a-f]{32}")
MAX_CHARS_IN_SEGMENT = 600
MAX_CHARS_IN_JOB = 1 << 16
_INLINE = "zlib:"


class Reads(NamedTuple):
    columns: Sequence[Sequence[Any]]
    """One for each field of `Mark`."""
    written: Sequence[str]
    """Absolute paths. What the job writes does not count, whichever of its segments read it."""
    working_folder: str
    machine: str

    @classmethod
    def of(cls, marks: Sequence[Mark], written: Sequence[str], working_folder: str) -> "Reads":
        columns = list(zip(*marks, strict=True)) or [()] * len(Mark._fields)
        return cls(columns, written, working_folder, this_machine())

    @property
    def marks(self) -> list[Mark]:
        return list(map(Mark, *self.columns))


def this_machine() -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(os.uname().nodename))


def store(
    reads: Reads, layout: Layout, durable: bool, max_chars: int = MAX_CHARS_IN_SEGMENT
) -> tuple[str, ...]:
    """Returns its reference, or none if it is empty."""
    if not reads.columns[0] and not reads.written:
        return ()
    data = zlib.compress(json.dumps(reads._asdict(), separators=(",", ":")).encode(), 1)
    if len(data) * 4 // 3 <= max_chars:
        return (_INLINE + base64.b64encode(data).decode(),)
    name = xxhash.xxh3_128_hexdigest(data)
    if _stored_bytes(name, layout) is None:
        _write(name, data, layout, durable)
    return (name,)


def bring_in(references: Iterable[str], origin: Layout, layout: Layout, durable: bool) -> None:
    """Copy the records that have files from another job's folder."""
    for name in filter(FILE_NAME.fullmatch, references):
        if _stored_bytes(name, layout) is None:
            if (data := _stored_bytes(name, origin)) is None:
                raise FileNotFoundError(errno.ENOENT, "it is missing or damaged", str(origin.reads / name))
            _write(name, data, layout, durable)


def _write(name: str, data: bytes, layout: Layout, durable: bool) -> None:
    layout.reads.mkdir(exist_ok=True)
    scratch = layout.reads / os.urandom(16).hex()  # Another worker may be writing the same.
    with layout.fs.replacing(layout.reads / name, durable=durable, scratch=scratch) as file:
        file.write(data)


def load(reference: str, layout: Layout) -> Reads | None:
    """None if it is missing or damaged."""
    try:
        is_inline = reference.startswith(_INLINE)
        data = (
            base64.b64decode(reference.removeprefix(_INLINE))
            if is_inline
            else _stored_bytes(reference, layout)
        )
        fields = json.loads(zlib.decompress(data or b""))
        return Reads(*(fields[name] for name in Reads._fields))
    except (ValueError, KeyError, zlib.error):
        return None


def _stored_bytes(name: str, layout: Layout) -> bytes | None:
    try:
        data = (layout.reads / name).read_bytes() if FILE_NAME.fullmatch(name) else b""
    except FileNotFoundError:
        return None
    return data if xxhash.xxh3_128_hexdigest(data) == name else None
