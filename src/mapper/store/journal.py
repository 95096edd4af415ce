"""The journal of a job in progress: one checksummed line for each committed segment."""

from __future__ import annotations

import bisect
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator

from ..errors import Failure
from ..storage.paths import AnyPath, each
from ..storage.s3_path import S3Path
from .documents import Base64, Model, check_segment
from .files import replacing
from .segments import Checksum, Segment

_WHOLE, _MORE = ".whole", ".more"
_OBJECT_NAME = re.compile(r"\d{12}\.(whole|more)")


class Record(Model):
    segment: Segment
    failures: tuple[Failure, ...] = ()
    schemas: tuple[Base64, ...] = ()
    """The different schemas of its parts."""


def encode(records: Iterable[Record]) -> bytes:
    bodies = (json.dumps(record.model_dump(), separators=(",", ":")).encode() for record in records)
    return b"".join(b"%s %s\n" % (str(Checksum(body)).encode(), body) for body in bodies)


def read(path: AnyPath) -> list[Record]:
    """The records in force, in row order. A damaged line is passed over, and its rows run again."""
    records: list[Record] = []
    for record in filter(None, map(_parse, _lines(path))):
        supersede(records, record)
    return records


def _lines(path: AnyPath) -> Iterator[bytes]:
    # A journal that is going belongs to a job that has just been published.
    with contextlib.suppress(FileNotFoundError):
        if isinstance(path, S3Path):
            objects = _objects(path)
            first = max((index for index, one in enumerate(objects) if one.suffix == _WHOLE), default=0)
            for data in each(S3Path.read_bytes, objects[first:], remote=True):
                yield from data.splitlines(keepends=True)
        else:
            with path.open("rb") as file:
                yield from file


def supersede(records: list[Record], record: Record) -> list[Record]:
    """Put a record in its place among records in row order. Returns those it overlaps and so replaces."""
    first = bisect.bisect_right(records, record.segment.start, key=lambda one: one.segment.stop)
    last = bisect.bisect_left(records, record.segment.stop, key=lambda one: one.segment.start)
    replaced, records[first:last] = records[first:last], [record]
    return replaced


def _parse(line: bytes) -> Record | None:
    checksum, _, body = line[:-1].partition(b" ")
    if not line.endswith(b"\n") or str(Checksum(body)).encode() != checksum:
        return None
    try:
        record = Record.model_validate(json.loads(body))
        check_segment(record.segment)
    except ValueError:
        return None
    return record


def replace(path: AnyPath, records: Iterable[Record], *, durable: bool) -> None:
    with replacing(path, durable=durable) as file:
        file.writelines(encode([record]) for record in records)


def append(path: AnyPath, records: Iterable[Record], *, durable: bool) -> None:
    with open(str(path), "a+b") as file:
        size = file.seek(0, os.SEEK_END)
        # A crash or a full disk may have cut the last line short; it must not swallow the next.
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * is_torn + encode(records))
        file.flush()
        if durable:
            os.fsync(file.fileno())


def upload(folder: S3Path, number: int, records: Iterable[Record], *, starts_anew: bool) -> None:
    """In S3 the journal is numbered objects, read in order from the last that starts it anew."""
    (folder / f"{number:012d}{_WHOLE if starts_anew else _MORE}").write_bytes(encode(records))


def next_number(folder: S3Path) -> int:
    return max((int(one.name[:12]) + 1 for one in _objects(folder)), default=0)


def _objects(folder: S3Path) -> list[S3Path]:
    return sorted(one for one in folder.iterdir() if _OBJECT_NAME.fullmatch(one.name))
