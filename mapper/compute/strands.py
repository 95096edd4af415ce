"""Make one segment of output rows that lie in several files, and some of whose columns are still the input's."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..fs.interface import AnyPath
from ..results.layout import Layout
from ..results.segments import ORIGIN, PLACE, Part, Segment
from ..results.writer import ShardWriter, Written
from ..sources.formats.arrow import FileReader
from ..sources.shards import layer_source, read_numbers
from ..sources.source import Indices, Source, as_array
from ..sources.views.beside import Beside
from ..sources.views.columns import Cast
from ..sources.views.joined import Joined
from ..sources.views.rows import Selection
from ..values.columns import arrow_column
from ..values.embedding import embedded
from ..values.encode import Site
from ..values.facts import INPUT, Facts
from ..values.kinds import schema_to_bytes
from ..values.tables import SchemaRules, without_columns
from .keys import only

MAX_LINKED_FILES = 16
"""In one segment. More would slow reading, and the list of them would grow with every edit."""
_AFTER_ALL = (1 << 62, 0)

Numbers = range | Indices


@dataclasses.dataclass(frozen=True)
class File:
    path: AnyPath
    part: Part

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return FileReader(str(self.path), seek_rows=()).schema


class Strand(NamedTuple):
    """Output rows that lie in one file, or that have no columns but the input's."""

    at: Numbers
    """Their places in the segment, ascending."""
    passed: frozenset[str]
    file: File | None = None
    rows: Numbers = range(0)
    """In the file."""
    stale: Set[str] = frozenset()
    """Columns of the file that hold another input's values."""

    @property
    def stored(self) -> set[str]:
        return set(self.file.part.columns) - self.stale if self.file else set()

    def has(self, columns: Iterable[str]) -> bool:
        """Whether its file is right for these columns as it is. One that it lacks is null."""
        if self.file is None:
            return False
        wanted = set(columns) - self.stored
        return wanted.isdisjoint(self.passed) and wanted.isdisjoint(self.file.part.columns)


def _picked(numbers: Numbers, at: Numbers) -> Numbers:
    if isinstance(at, range):
        return numbers[at.start : at.stop]
    return at + numbers.start if isinstance(numbers, range) else numbers[at]


def _is_in_order(numbers: Sequence[Numbers]) -> bool:
    """Whether they count from 0, one after the other."""
    ends = itertools.pairwise(itertools.accumulate(map(len, numbers), initial=0))
    return all(
        one == range(*span) if isinstance(one, range) else np.array_equal(one, np.arange(*span))
        for one, span in zip(numbers, ends, strict=True)
    )


def in_files(files: Sequence[File], at: Numbers, passed: frozenset[str]) -> Iterator[Strand]:
    """Of files whose rows follow each other."""
    done = 0
    for file in files:
        yield Strand(at[done : (done := done + file.part.rows)], passed, file, range(file.part.rows))


def groups_of(labels: Indices) -> Iterator[tuple[int, Indices]]:
    """Each label with its places, which ascend."""
    order = np.argsort(labels, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1) if len(order) else ():
        yield int(labels[places[0]]), places


class StoredRows:
    """The output rows of a committed segment."""

    def __init__(self, layout: Layout, segment: Segment) -> None:
        self._layout, self._segment = layout, segment
        self.files = [File(layout.locate(part.path), part) for part in segment.parts]

    def _numbers(self, column: str) -> Numbers:
        part = self._segment.numbers
        if part is None or column not in part.columns:
            return range(self._segment.rows)
        return read_numbers(self._layout.locate(part.path), part, column)

    @property
    def origins(self) -> Numbers:
        return self._numbers(ORIGIN)

    @functools.cached_property
    def places(self) -> Numbers:
        return self._numbers(PLACE)

    def strands(self, passed: frozenset[str]) -> Iterable[Strand]:
        every = range(self._segment.rows)
        if self.files and not self._segment.is_reordered:
            return in_files(self.files, every, passed)
        return self.some(as_array(every), as_array(every), passed, frozenset())

    def some(self, rows: Indices, at: Indices, passed: frozenset[str], stale: Set[str]) -> Iterator[Strand]:
        if not self.files:
            yield Strand(at, passed)
            return
        places = as_array(_picked(self.places, rows))
        starts = np.cumsum([0, *(file.part.rows for file in self.files)])
        for number, own in groups_of(np.searchsorted(starts, places, side="right") - 1):
            yield Strand(at[own], passed, self.files[number], places[own] - starts[number], stale)


Piece = tuple[Segment, Sequence[tuple[int, int]]]
"""A committed segment, and the ranges that its output rows have among those of several."""


def strands_of(pieces: Sequence[Piece], start: int, layout: Layout) -> tuple[list[Strand], Numbers]:
    """Also each output row's input row, counted from `start`, where it passes columns."""
    if len(pieces) == 1 and (segment := pieces[0][0]).start == start:
        stored = StoredRows(layout, segment)
        return list(stored.strands(frozenset(segment.passed))), stored.origins
    strands, origins = [], np.zeros(sum(segment.rows for segment, _ in pieces), np.int64)
    for segment, places in (piece for piece in pieces if piece[0].rows):
        stored, at = StoredRows(layout, segment), np.concatenate([np.arange(*one) for one in places])
        origins[at] = as_array(stored.origins) + (segment.start - start)
        strands += [one._replace(at=_picked(at, one.at)) for one in stored.strands(frozenset(segment.passed))]
    return strands, origins


@dataclasses.dataclass
class _Cloth:
    """The parts of a segment, as they are gathered."""

    parts: list[Part] = dataclasses.field(default_factory=list)
    schemas: set[bytes] = dataclasses.field(default_factory=set)
    placed: list[tuple[Numbers, Numbers]] = dataclasses.field(default_factory=list)
    """Output rows, and their places among the rows of the parts."""
    linked: int = 0

    def add(self, parts: Sequence[Part], schema: pa.Schema, rows: list[tuple[Numbers, Numbers]]) -> None:
        first = sum(part.rows for part in self.parts)
        own = range(first, first + sum(part.rows for part in parts))
        self.placed += [(at, _picked(own, places)) for at, places in rows]
        self.parts += parts
        self.schemas.add(schema_to_bytes(schema))


@dataclasses.dataclass
class Loom:
    strands: list[Strand]
    origins: Numbers
    """For each output row, its row of `source`."""
    source: Source
    start: int
    rules: SchemaRules
    passed: frozenset[str]
    """What the segment is to leave out. Every strand passes these."""

    def __post_init__(self) -> None:
        self.strands = [one for one in self.strands if len(one.at)]

    def _input(self, names: Sequence[str], at: Numbers) -> Source:
        return Selection(only(self.source, names), _picked(self.origins, at))

    def _in_order(self, names: Set[str]) -> list[str]:
        return [name for name in self.source.schema.names if name in names]

    def facts_of_filling(self) -> Facts:
        """Passed columns were never looked at. Those that are now to be stored may have to widen."""
        facts = Facts()
        for passed in {one.passed for one in self.strands if one.passed - self.passed}:
            own = [one.at for one in self.strands if one.passed == passed]
            at = range(len(self.origins)) if len(own) == len(self.strands) else np.sort(np.concatenate(own))
            names, origins, done = self._in_order(passed - self.passed), _picked(self.origins, at), 0
            for batch in self._input(names, at).batches(0, len(at)):
                rows = origins[done : (done := done + batch.num_rows)]
                facts = facts.merge(
                    Facts(fields={name: self._survey(batch[name], name, rows) for name in names})
                )
        return facts

    def _survey(self, array: pa.Array, name: str, origins: Numbers) -> Facts:
        site = Site(self.rules.place(name), lambda index: self.start + int(origins[index]))
        facts = arrow_column(array, INPUT, self.rules.source_fields[name]).encode(site).facts
        # The rows have been counted, and the column has its place.
        return dataclasses.replace(facts, count=facts.count - len(array), position=_AFTER_ALL)

    def _view(self, strand: Strand, schema: pa.Schema) -> Source:
        stored = strand.stored.intersection(schema.names)
        parts: list[Source] = []
        if strand.file:
            own = pa.schema([field for field in strand.file.schema if field.name in stored])
            parts.append(Selection(layer_source([(strand.file.path, strand.file.part)], own), strand.rows))
        if (filled := self._in_order(strand.passed.intersection(schema.names) - stored)) or not parts:
            parts.append(self._input(filled, strand.at))
        return Cast(_beside(parts), schema)

    def woven(self, strands: Sequence[Strand], schema: pa.Schema) -> tuple[Source, Numbers]:
        """Their rows in order, and where those are in the segment."""
        # Read in one sweep, since an input may be slow to go back in.
        shared = self._in_order(frozenset(schema.names).intersection(*(one.passed for one in strands)))
        made = without_columns(schema, set(shared))
        rows: Source = Joined(made, [self._view(one, made) for one in strands])
        at: Numbers = range(rows.rows)
        if not _is_in_order([one.at for one in strands]):
            order = np.argsort(at := np.concatenate([as_array(one.at) for one in strands]))
            rows, at = Selection(rows, order), at[order]
        parts = [rows] * (len(made) > 0 or not shared) + [self._input(shared, at)] * bool(shared)
        return Cast(_beside(parts), schema), at

    def weave(
        self,
        writer: ShardWriter,
        schema: pa.Schema,
        may_keep: Callable[[File], bool],
        warn_of_unread_files: Callable[[str], None] | None,
    ) -> Written:
        """Files that are right as they are stay, or are linked. The other rows are written, with media if asked."""
        schema = without_columns(schema, self.passed) if self.passed else schema
        own, cloth = list(writer.parts), _Cloth()
        strands = [] if self.passed and not len(schema) else self.strands
        fitting = [one for one in strands if one.file and one.has(schema.names) and may_keep(one.file)]
        kept = self._kept(fitting, own)
        for file, held in kept:
            rows = [(one.at, one.rows) for one in held]
            if file.part in own:
                cloth.add([file.part], file.schema, rows)
            else:
                shown = list(filter(set(file.part.columns).__contains__, schema.names))
                part = dataclasses.replace(writer.link(file.part, file.path), columns=tuple(shown))
                cloth.add([part], pa.schema(map(file.schema.field, shown)), rows)
                cloth.linked += part.size
        staying = {id(one) for _, held in kept for one in held}
        if rest := [one for one in strands if id(one) not in staying]:
            woven, at = self.woven(rest, schema)
            before = len(writer.parts)
            for batch in woven.batches(0, woven.rows):
                for piece in embedded(batch, warn_of_unread_files) if warn_of_unread_files else [batch]:
                    writer.add(piece)
            writer.close()
            cloth.add(writer.parts[before:], schema, [(at, range(len(at)))])
        writer.drop([part for part in own if part not in cloth.parts])
        numbers = writer.add_numbers(columns) if (columns := self._numbers(cloth)) else None
        passed = tuple(self._in_order(self.passed))
        return Written(
            tuple(cloth.parts), tuple(cloth.schemas), len(self.origins), passed, numbers, cloth.linked
        )

    @staticmethod
    def _kept(strands: list[Strand], own: list[Part]) -> list[tuple[File, list[Strand]]]:
        """The segment's own files in order, then the others that have the most of its rows."""
        by_file: dict[Any, tuple[File, list[Strand]]] = {}
        for strand in strands:
            assert strand.file is not None
            # Earlier jobs may have the same file under several names.
            key = part if (part := strand.file.part) in own else (part.checksum, part.size, part.columns)
            by_file.setdefault(key, (strand.file, []))[1].append(strand)
        others = [entry for key, entry in by_file.items() if not isinstance(key, Part)]
        others.sort(key=lambda entry: -sum(len(one.at) for one in entry[1]))
        others = sorted(others[:MAX_LINKED_FILES], key=lambda entry: entry[1][0].at[0])
        return [by_file[part] for part in own if part in by_file] + others

    def _numbers(self, cloth: _Cloth) -> dict[str, Indices]:
        numbers = {}
        if self.passed and not _is_in_order([self.origins]):
            numbers[ORIGIN] = as_array(self.origins)
        # A linked file may have other columns too, so it never passes for a plain shard.
        if cloth.linked or not _is_in_order([at for at, _ in cloth.placed]):
            numbers[PLACE] = np.empty(len(self.origins), np.int64)
            for at, places in cloth.placed:
                numbers[PLACE][as_array(at)] = as_array(places)
        return numbers


def _beside(parts: Sequence[Source]) -> Source:
    return (
        parts[0]
        if len(parts) == 1
        else Beside(pa.schema([one for part in parts for one in part.schema]), parts)
    )
