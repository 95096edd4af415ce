"""The unit of truth: a range of input rows, and the files that hold its output."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from ..fs.interface import AnyPath
from ..fs.paths import fs_of

CHECKSUM_ALGORITHM = "xxh3_64"
ORIGIN, PLACE = "origin", "place"
"""A row's input row, counted from its segment's start; and its place among the rows of all the parts."""
_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    """One shard file."""

    path: str
    rows: int
    columns: tuple[str, ...]
    size: int
    checksum: str


@dataclass(frozen=True)
class Given:
    """A hash of the input columns that a segment's files and facts follow from."""

    columns: tuple[str, ...]
    digest: str


RowRun = tuple[int, int, int]
"""Input rows from one to before another, and how many output rows they gave."""


class Cost(NamedTuple):
    """Of the one call of a trial's segment."""

    seconds: float
    setup_seconds: float | None
    """What came before, if it was a worker's first."""


@dataclass(frozen=True)
class Segment:
    """Input rows `start` up to `stop`. Unless it is layered, its parts are its output rows in order."""

    start: int
    stop: int
    rows: int
    fingerprint: str
    durable: bool
    parts: tuple[Part, ...]
    facts: str
    """What its rows showed about each column, packed."""
    reads: tuple[str, ...] | None = None
    """References to the records of the files that its rows depend on. None from a release that kept none."""
    variables: tuple[tuple[str, str], ...] = ()
    """Those that they depend on, each with a hash of its value."""

    passed: tuple[str, ...] = ()
    """The input's columns that its rows have as they were. Its parts leave them out."""
    numbers: Part | None = None
    """For each output row, where these are not its own number: `ORIGIN` and `PLACE`."""
    given: Given | None = None
    token: str = ""
    """Names the page of its answers' keys."""
    reused: int = 0
    """Input rows whose answers came from another job."""
    on_promise: bool = False
    """Whether some of those are answers only by the word of `reuse="rows"`."""
    linked: int = 0
    """Bytes of its files that another job wrote."""

    missing: int = 0
    """Rows of its range that it neither answers nor skips. Other segments may. A result has none."""
    runs: tuple[RowRun, ...] = ()
    """The rows that it answers, counted from `start`, unless it answers them all."""
    cost: Cost | None = None

    @property
    def input_rows(self) -> int:
        return self.stop - self.start - self.missing

    @property
    def files(self) -> tuple[Part, ...]:
        return (*self.parts, self.numbers) if self.numbers else self.parts

    @property
    def size(self) -> int:
        return sum(part.size for part in self.files)

    @property
    def is_layered(self) -> bool:
        return bool(self.passed or self.numbers)

    @property
    def is_reordered(self) -> bool:
        return self.numbers is not None and PLACE in self.numbers.columns


class Checksum:
    def __init__(self, data: bytes = b"") -> None:
        self._hasher = xxhash.xxh3_64(data)
        self.update = self._hasher.update

    def __str__(self) -> str:
        return f"{CHECKSUM_ALGORITHM}:{self._hasher.hexdigest()}"


def feed(update: Callable[[bytes], object], path: AnyPath) -> None:
    with fs_of(path).open(path) as file:
        while block := file.read(_READ_BYTES):
            update(block)


def damage_to(part: Part, path: AnyPath, *, thorough: bool) -> str | None:
    """What is wrong with a shard, if anything. Only a thorough look reads it."""
    try:
        size = path.stat().st_size
        if size != part.size:
            return f"has {size:,} bytes instead of {part.size:,}"
        if thorough:
            checksum = Checksum()
            feed(checksum.update, path)
            if str(checksum) != part.checksum:
                return "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    return None


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())
