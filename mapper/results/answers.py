"""The keys of a job's answers, by which later jobs find them.

A page lists the calls of one segment: a hash of what each read, and where its output rows are. Pages lie in the
cache, wherever the job does. They are never synced, since losing one costs only time.
"""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import MapperError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, parse_path
from ..fs.vanishing import despite_removal
from .layout import ANSWERS_NAME, RESULTS_NAME
from .segments import Checksum, digest_of

ANSWER = np.dtype(
    [("key", "<u8", 2), ("born", "<i8"), ("start", "<i8"), ("count", "<u4"), ("pattern", "<u4")]
)
"""`born` tells an answer from others to the same question, and is about when it was given, in nanoseconds.
`start` and `count` are of its output rows in the segment."""
Answers = NDArray[np.void]

KIN_NAME = TOKEN_NAME = re.compile(r"[0-9a-f]{32}")
_BOOK_NAME = re.compile(r"(\d{20})-[0-9a-f]{16}(-afresh)?")
_COVER_NAME = "job.json"
_COUNTED = ("born", "start", "count", "pattern")


class Scope(NamedTuple):
    """What of its input a call depended on."""

    read: tuple[str, ...]
    """The columns whose values make its key."""
    named: tuple[str, ...]
    """Those that it read, wrote, deleted or asked for, present or not."""
    lists: bool
    """Whether it saw all the names."""
    fields: str
    """A hash of what the schema said of these."""


class Pattern(NamedTuple):
    """What some calls have in common."""

    scope: Scope
    facts: str
    """Of one call's output, as JSON. They leave out the passed columns, if it merges."""
    passed: tuple[str, ...]
    """Those of the named columns that it left as they were."""
    merges: bool
    """Whether the columns that it did not name stay."""
    drew: bool
    """Whether it drew random numbers without a seed."""
    kept: str
    """For a filter's batch, a bit for each row, in hexadecimal."""


class Section(NamedTuple):
    """The answers to single rows, or to whole batches."""

    is_by_batch: bool
    patterns: list[Pattern]
    answers: Answers
    seconds: float
    is_complete: bool
    """Whether every call of the segment is here."""


class Page(NamedTuple):
    start: int
    stop: int
    """The same as `start` if its segment misses rows."""
    inputs: list[str]
    """The columns of the job's input."""
    embedded: list[str]
    """Those of its output that hold the bytes of files, where the function gave their paths."""
    is_uneven: bool
    """Whether a batch gave more or fewer rows than it took."""
    sections: list[Section]

    def section(self, is_by_batch: bool) -> Section | None:
        return next((one for one in self.sections if one.is_by_batch == is_by_batch), None)

    def to_bytes(self) -> bytes:
        sections = [one._replace(answers=len(one.answers)) for one in self.sections]  # type: ignore[arg-type]
        head = json.dumps(self._replace(sections=sections)).encode()
        answers = np.concatenate([one.answers for one in self.sections])
        steps = b"".join(np.diff(answers[name].astype("<i8"), prepend=0).tobytes() for name in _COUNTED)
        body = zlib.compress(head + b"\n" + steps, 1) + answers["key"].tobytes()
        return b"%s\n%s" % (str(Checksum(body)).encode(), body)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Page | None":
        checksum, _, body = data.partition(b"\n")
        if str(Checksum(body)).encode() != checksum:
            return None
        unpacker = zlib.decompressobj()
        head, _, steps = unpacker.decompress(body).partition(b"\n")
        keys = np.frombuffer(unpacker.unused_data, "<u8").reshape(-1, 2)
        answers = np.empty(len(keys), ANSWER)
        answers["key"] = keys
        for name, column in zip(
            _COUNTED, np.frombuffer(steps, "<i8").reshape(len(_COUNTED), -1), strict=True
        ):
            answers[name] = np.cumsum(column)
        *fields, listed = json.loads(head)
        done = 0
        sections = [
            Section(
                is_by_batch,
                list(map(_pattern, patterns)),
                answers[done : (done := done + count)],
                seconds,
                is_complete,
            )
            for is_by_batch, patterns, count, seconds, is_complete in listed
        ]
        return cls._make([*fields, sections])


def joined_page(
    pages: Sequence[tuple[Page | None, Sequence[tuple[int, int]]]], start: int, stop: int
) -> Page | None:
    """Each comes with the ranges that its segment's output rows have in the joined one."""
    present = [(page, places) for page, places in pages if page]
    is_uneven, sections = any(page.is_uneven for page, _ in present), []
    for is_by_batch in (True,) if is_uneven else (False, True):
        found = [(one, places) for page, places in present if (one := page.section(is_by_batch))]
        numbers: dict[Pattern, int] = {}
        moved = []
        for section, places in found:
            answers = section.answers.copy()
            own = np.array([numbers.setdefault(pattern, len(numbers)) for pattern in section.patterns])
            lows, highs = np.array(places, np.int64).reshape(-1, 2).T
            before = np.cumsum(highs - lows) - (highs - lows)
            run = np.searchsorted(before, answers["start"], side="right") - 1
            answers["pattern"], answers["start"] = (
                own[answers["pattern"]],
                answers["start"] + (lows - before)[run],
            )
            moved.append(answers)
        if found:
            is_complete = sum(one.is_complete for one, _ in found) == sum(bool(places) for _, places in pages)
            answers, seconds = np.concatenate(moved), sum(one.seconds for one, _ in found)
            answers = answers[np.argsort(answers["start"], kind="stable")]
            sections.append(Section(is_by_batch, list(numbers), answers, seconds, is_complete))
    embedded = sorted({name for page, _ in present for name in page.embedded})
    return Page(start, stop, present[0][0].inputs, embedded, is_uneven, sections) if sections else None


def _pattern(fields: Any) -> Pattern:
    (read, named, *scope), facts, passed, *flags = fields
    return Pattern(Scope(tuple(read), tuple(named), *scope), facts, tuple(passed), *flags)


class Book(NamedTuple):
    """The pages of one job."""

    folder: Path
    started_ns: int
    is_afresh: bool

    @classmethod
    def of(cls, cache_dir: Path, kin: str, root: AnyPath, started_ns: int, is_afresh: bool) -> "Book":
        name = f"{started_ns:020d}-{root_digest(root, cache_dir)}" + "-afresh" * is_afresh
        return cls(cache_dir / ANSWERS_NAME / kin / name, started_ns, is_afresh)

    @property
    def root_digest(self) -> str:
        return self.folder.name.split("-")[1]

    @property
    def _cache_dir(self) -> Path:
        return self.folder.parents[2]

    def begin(self, root: AnyPath, rows: int) -> None:
        def write_cover() -> None:
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / _COVER_NAME).write_text(json.dumps([_within(self._cache_dir, root), rows]))

        with contextlib.suppress(OSError):  # A job with `output=` needs no cache.
            if self.cover() is None:
                despite_removal(write_cover)

    def cover(self) -> tuple[AnyPath, int] | None:
        """The job's folder, and the rows of its input."""
        try:
            root, rows = json.loads((self.folder / _COVER_NAME).read_bytes())
            path = parse_path(root)
            return self._cache_dir / path if isinstance(path, Path) else path, int(rows)
        except (OSError, ValueError, TypeError, MapperError):
            return None

    def add(self, token: str, page: bytes) -> None:
        with contextlib.suppress(OSError):
            (self.folder / token).write_bytes(page)

    def drop(self, token: str) -> None:
        with contextlib.suppress(OSError):
            if TOKEN_NAME.fullmatch(token):
                (self.folder / token).unlink()

    def copy(self, token: str, origin: "Book") -> None:
        with contextlib.suppress(OSError):
            if TOKEN_NAME.fullmatch(token):
                fs_of(self.folder).copy(origin.folder / token, self.folder / token, durable=False)

    def page(self, token: str) -> Page | None:
        try:
            return (
                Page.from_bytes((self.folder / token).read_bytes()) if TOKEN_NAME.fullmatch(token) else None
            )
        except OSError:
            return None

    def pages(self) -> Iterator[tuple[str, Page]]:
        """With their tokens, in row order."""
        for token in sorted(_names_in(self.folder)):
            if page := self.page(token):
                yield token, page

    def files(self) -> list[Path]:
        names = _names_in(self.folder)
        return [self.folder / name for name in names if name == _COVER_NAME or TOKEN_NAME.fullmatch(name)]

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            for path in self.files():
                path.unlink()
            self.folder.rmdir()
            self.folder.parent.rmdir()


def new_token(start_row: int) -> str:
    return f"{start_row:016x}{os.urandom(8).hex()}"


def _within(cache_dir: Path, root: AnyPath) -> str:
    """Relative for a job in the cache, which may be mounted elsewhere tomorrow."""
    return (
        str(root).removeprefix(f"{cache_dir}/")
        if str(root).startswith(f"{cache_dir}/{RESULTS_NAME}/")
        else str(root)
    )


def root_digest(root: AnyPath, cache_dir: Path) -> str:
    return digest_of(_within(cache_dir, root))[:16]


def books_of(cache_dir: Path, kin: str) -> list[Book]:
    """Newest first."""
    return _books_in(cache_dir / ANSWERS_NAME / kin) if KIN_NAME.fullmatch(kin) else []


def _books_in(folder: Path) -> list[Book]:
    found = map(_BOOK_NAME.fullmatch, sorted(_names_in(folder), reverse=True))
    return [Book(folder / name[0], int(name[1]), bool(name[2])) for name in found if name]


def remove_dead(books: Sequence[Book], is_live: Callable[[Book], bool]) -> None:
    """That of a `cache=False` stays as long as there are answers which it may have replaced."""
    live = {book for book in books if is_live(book)}
    oldest = {book.started_ns for book in live}
    for book in set(books) - live:
        if not (book.is_afresh and any(started_ns < book.started_ns for started_ns in oldest)):
            book.remove()


def remove_replaced(own: Book) -> None:
    """The books of the jobs that a folder held before it was given this result."""
    remove_dead(_books_in(own.folder.parent), lambda book: book == own or book.root_digest != own.root_digest)


def kins_in(cache_dir: Path) -> list[str]:
    return list(filter(KIN_NAME.fullmatch, _names_in(cache_dir / ANSWERS_NAME)))


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
