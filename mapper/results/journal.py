"""The journal of a job in progress: one checksummed line for each committed segment."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator

from ..errors import CorruptDataError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from .documents import Document, Job, Model, check_segment, read_document
from .records import Coverage, Record
from .segments import Checksum

_WHOLE, _MORE = ".whole", ".more"
MAX_DEAD_LINES = 500
"""Or as many as are in force. Past that, the journal is written anew."""
_NUMBERED_NAME = re.compile(r"\d{12}\.(whole|more)")


class FormerJob(Model):
    job: Job
    records: tuple[Record, ...]


class Former(Document):
    """Unfinished jobs that the present one has replaced. Their answers may serve it."""

    jobs: tuple[FormerJob, ...]


def former_jobs(path: AnyPath) -> tuple[FormerJob, ...]:
    with contextlib.suppress(CorruptDataError):
        return found.jobs if (found := read_document(Former, path)) else ()
    return ()


def _line(record: Record) -> bytes:
    fields = record.model_dump()
    if record.segment.missing:  # So that a release which would take it for whole passes it over.
        fields["sparse"] = fields.pop("segment")
    body = json.dumps(fields, separators=(",", ":")).encode()
    return b"%s %s\n" % (str(Checksum(body)).encode(), body)


def read(path: AnyPath) -> list[Record]:
    """The records in force, in row order. A damaged line is passed over, and its rows run again."""
    return Coverage(filter(None, map(_parse, _lines(path)))).all()


def _lines(path: AnyPath) -> Iterator[bytes]:
    # A journal that is going belongs to a job that has just been published.
    with contextlib.suppress(FileNotFoundError):
        if (fs := fs_of(path)).can_append:
            with fs.open(path) as file:
                yield from file
        else:
            files = _numbered_files(path)
            first = max((index for index, one in enumerate(files) if one.suffix == _WHOLE), default=0)
            for data in fs.each(lambda one: one.read_bytes(), files[first:]):
                yield from data.splitlines(keepends=True)


def _parse(line: bytes) -> Record | None:
    checksum, _, body = line[:-1].partition(b" ")
    if not line.endswith(b"\n") or str(Checksum(body)).encode() != checksum:
        return None
    try:
        fields = json.loads(body)
        record = Record.model_validate({"segment": fields.get("sparse"), **fields})
        check_segment(record.segment)
    except (ValueError, AttributeError):
        return None
    return record


class JournalWriter:
    """Where no file can grow, the journal is a folder of numbered files, read from the last that is whole."""

    def __init__(self, path: AnyPath, durable: bool) -> None:
        self._path, self._fs, self._durable = path, fs_of(path), durable
        # A number is never used twice: an upload that seemed to fail may have arrived.
        self._numbers = itertools.count(max((int(one.name[:12]) + 1 for one in self._files()), default=0))
        self._lines = self._dead_lines = 0

    def _files(self) -> list[AnyPath]:
        return [] if self._fs.can_append else _numbered_files(self._path)

    def replace(self, records: Iterable[Record], suffix: str = _WHOLE) -> None:
        path = self._path if self._fs.can_append else self._path / f"{next(self._numbers):012d}{suffix}"
        with self._fs.replacing(path, durable=self._durable) as file:
            file.writelines(map(_line, records))

    def append(self, records: Iterable[Record]) -> None:
        if self._fs.can_append:
            self._fs.append_lines(self._path, b"".join(map(_line, records)), durable=self._durable)
        else:
            self.replace(records, _MORE)

    def tidy(self, added: int, replaced: int) -> None:
        """After an append."""
        self._lines, self._dead_lines = self._lines + added - replaced, self._dead_lines + replaced
        if self._dead_lines > max(MAX_DEAD_LINES, self._lines):
            self._dead_lines = 0
            with contextlib.suppress(OSError):  # What was appended stands.
                self.replace(read(self._path))

    def remove(self) -> None:
        if self._fs.can_append:
            self._path.unlink(missing_ok=True)
        else:
            self._fs.remove_folder(self._path)


def _numbered_files(folder: AnyPath) -> list[AnyPath]:
    return sorted((one for one in folder.iterdir() if _NUMBERED_NAME.fullmatch(one.name)), key=str)
