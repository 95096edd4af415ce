"""The journal of a job in progress: one checksummed line for each committed segment."""

from __future__ import annotations

import bisect
import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ..errors import Failure
from .documents import Base64, Model, check_segment
from .segments import Checksum, Segment


class Record(Model):
    segment: Segment
    failures: tuple[Failure, ...] = ()
    schemas: tuple[Base64, ...] = ()
    """The different schemas of its parts."""


def encode(records: Iterable[Record]) -> bytes:
    bodies = (json.dumps(record.model_dump(), separators=(",", ":")).encode() for record in records)
    return b"".join(b"%s %s\n" % (str(Checksum(body)).encode(), body) for body in bodies)


def read(path: Path) -> list[Record]:
    """The records in force, in row order. A damaged line is passed over, and its rows run again."""
    records: list[Record] = []
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            if record := _parse(line):
                supersede(records, record)
    return records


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


def append(path: Path, records: Iterable[Record], *, durable: bool) -> None:
    with path.open("a+b") as file:
        size = file.seek(0, os.SEEK_END)
        # A crash or a full disk may have cut the last line short; it must not swallow the next.
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * is_torn + encode(records))
        file.flush()
        if durable:
            os.fsync(file.fileno())
