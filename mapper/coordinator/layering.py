"""Make a finished job's segments and its input into layers, which stand alone and store nothing twice."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from ..compute.destination import Destination
from ..compute.keys import only
from ..compute.rewriting import CopyTask
from ..compute.strands import StoredRows
from ..plan.matching import RunTasks
from ..results.copies import Copy, Shelf
from ..results.documents import Group, Layers
from ..results.folder import Folder
from ..results.health import reported
from ..results.segments import PLACE, Part, Segment, digest_of
from ..results.writer import Written
from ..sources.source import Indices, Source, as_array
from ..sources.tracing import Block, Linked, Trace, blocks_of, trace
from ..sources.views.rows import Selection
from ..values.kinds import field_to_bytes
from ..values.metadata import tagged_fields
from ..values.tables import without_columns

MIN_SHARE_IN_USE = 0.1
"""Of the rows of some files. Below it, writing those rows anew frees more than it costs."""
BYTES_A_FILE = 64 << 10
"""To open one costs at least as much as to copy this many."""


def distinct_parts(segments: Sequence[Segment]) -> dict[tuple[str, int], Part]:
    """Segments link an earlier job's file under names of their own."""
    return {(part.checksum, part.size): part for segment in segments for part in segment.parts}


def are_sparse(segments: Sequence[Segment]) -> bool:
    stored = sum(part.rows for part in distinct_parts(segments).values())
    return sum(segment.rows for segment in segments) < MIN_SHARE_IN_USE * stored


class _Placed(NamedTuple):
    columns: dict[str, str]
    pieces: Sequence[Linked | Block]
    numbers: Part | None


@dataclasses.dataclass
class _Wanted:
    """The columns of one block that the result needs, and the files found so far for each."""

    block: Block
    parts: dict[str, Sequence[Part] | None] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def fields(self) -> dict[str, str]:
        tagged = tagged_fields(self.block.source.schema)
        return {name: digest_of([name, field_to_bytes(tagged[name]).hex()]) for name in self.parts}

    @property
    def missing(self) -> list[str]:
        return [name for name, parts in self.parts.items() if parts is None]


@dataclasses.dataclass
class Layering:
    folder: Folder
    destination: Destination
    shelf: Shelf
    run_tasks: RunTasks
    written: int = 0
    """Bytes, beyond those of the segments."""

    def __post_init__(self) -> None:
        self._layout = self.folder.layout
        self._numbers: dict[bytes, Part] = {}
        self._linked: list[Path] = []

    def layers(
        self, segments: Sequence[Segment], source: Source, schema: pa.Schema, passed: Sequence[str]
    ) -> Layers:
        origins = self._origins(segments) if passed else None
        rows = source if origins is None else Selection(source, origins)
        traces = trace(source, passed, lambda root: self._layout.fs.can_link(root, self._layout.root))
        placed = [self._placed(one if origins is None else one.at(origins), rows) for one in traces]
        if made := without_columns(schema, set(passed)).names:
            placed.append(self._placed(self._own(segments, made), None))
        copies = self._copies(placed)
        groups = tuple(group for one in placed for group in self._groups(one, copies))
        self.folder.link(self._linked)
        return Layers(segments=tuple(segments), groups=groups, durable=self.folder.durable)

    def _origins(self, segments: Sequence[Segment]) -> Indices | None:
        if all(one.rows == one.stop - one.start for one in segments):
            return None
        return np.concatenate(
            [as_array(StoredRows(self._layout, one).origins) + one.start for one in segments]
        )

    def _own(self, segments: Sequence[Segment], names: list[str]) -> Trace:
        is_reordered = any(segment.is_reordered for segment in segments)
        distinct = distinct_parts(segments)
        parts = list(distinct.values()) if is_reordered else [part for one in segments for part in one.parts]
        starts = dict(
            zip(distinct, itertools.accumulate((part.rows for part in parts), initial=0), strict=False)
        )

        def places_in(segment: Segment) -> Indices:
            places, counts = (
                as_array(StoredRows(self._layout, segment).places),
                [one.rows for one in segment.parts],
            )
            ends = np.cumsum(counts, dtype=np.int64)
            moves = np.array([starts[one.checksum, one.size] for one in segment.parts], np.int64) - (
                ends - counts
            )
            return places + moves[np.searchsorted(ends, places, side="right")]

        def places() -> Indices:
            return np.concatenate([places_in(one) for one in segments if one.rows])

        pieces = [Linked(Path(str(self._layout.locate(part.path))), part) for part in parts]
        return Trace({name: name for name in names}, pieces, places if is_reordered else None)

    def _placed(self, one: Trace, rows: Source | None) -> _Placed:
        """Without the pieces that no row is in. `rows` has the columns, in case they are to be written anew."""
        if one.numbers:
            self._linked.append(one.numbers.path)
        if one.places is None or one.numbers:
            return _Placed(one.columns, one.pieces, one.numbers and one.numbers.part)
        places, counts = one.places(), np.array([piece.rows for piece in one.pieces])
        homes = np.searchsorted(np.cumsum(counts), places, side="right")
        is_used = np.bincount(homes, minlength=len(counts)) > 0
        if rows is not None and len(places) < MIN_SHARE_IN_USE * counts[is_used].sum():
            return _Placed(
                {name: name for name in one.columns}, blocks_of(rows, 0, rows.rows, rows.size, None), None
            )
        if not is_used.all():
            places = places - np.cumsum(counts * ~is_used)[homes]
        del homes
        is_every_row = len(places) == counts[is_used].sum() and (np.diff(places) == 1).all()
        pieces = list(itertools.compress(one.pieces, is_used))
        return _Placed(one.columns, pieces, None if is_every_row else self._written(places))

    def _written(self, places: Indices) -> Part:
        if (key := xxhash.xxh3_128_digest(np.ascontiguousarray(places).data)) not in self._numbers:
            with self.destination.writer(0) as writer:
                self._numbers[key] = writer.add_numbers({PLACE: places})
            self._stage(writer.parts)
        return self._numbers[key]

    def _stage(self, parts: Sequence[Part]) -> None:
        self.folder.stage(parts)
        self.written += sum(part.size for part in parts)

    def _copies(self, placed: Sequence[_Placed]) -> Callable[[Block], dict[str, Any]]:
        """Find or write the blocks' columns. Gives, for a block, the parts of each."""
        wanted: dict[str | int, _Wanted] = {}
        for one in placed:
            for block in (piece for piece in one.pieces if isinstance(piece, Block)):
                own = wanted.setdefault(block.key or id(block), _Wanted(block))
                own.parts.update(dict.fromkeys(one.columns.values()))
        suspects = reported(self._layout) if wanted else set()
        for own in wanted.values():
            for copy in self.shelf.copies_of(own.block.key, suspects) if own.block.key else ():
                self._take(copy, own)
        lacking = [own for own in wanted.values() if own.missing]

        def enter(number: int, written: Written) -> None:
            own = lacking[number]
            own.parts.update(dict.fromkeys(own.missing, self._shelved(own, written.parts, suspects)))

        narrowed = functools.cache(only)
        tasks = [
            CopyTask(
                start, narrowed(source, tuple(own.missing)).window(start, start + rows), self.destination
            )
            for own in lacking
            for source, start, rows, _ in [own.block]
        ]
        self.run_tasks(
            tasks, enter, sum(one.source.size + len(one.source.paths()) * BYTES_A_FILE for one in tasks)
        )
        return lambda block: wanted[block.key or id(block)].parts

    def _take(self, copy: Copy, own: _Wanted) -> None:
        has = set(copy.fields)
        names = [name for name in own.missing if own.fields[name] in has]
        if names and sum(part.rows for part in copy.parts) == own.block.rows and self._link(copy):
            own.parts.update(dict.fromkeys(names, copy.parts))

    def _link(self, copy: Copy) -> bool:
        with contextlib.suppress(FileNotFoundError):  # The cache has just been cleaned.
            self.folder.link([self.shelf.folder / part.path for part in copy.parts])
            return True
        return False

    def _shelved(self, own: _Wanted, parts: Sequence[Part], suspects: set[str]) -> Sequence[Part]:
        """A file that was moved or touched is read again, but the copy that the shelf has of it still serves."""
        fields = [own.fields[name] for name in own.missing]
        contents = digest_of([(part.checksum, part.size) for part in parts])
        if same := next(filter(self._link, self.shelf.copies_of(contents, suspects)), None):
            for part in parts:
                self._layout.uncommitted(part.path).unlink()
            parts = same.parts
        else:
            self._stage(parts)
        paths = {part: Path(str(self._layout.staging), part.path) for part in parts}
        for key in (own.block.key, contents) if own.block.key else ():
            self.shelf.add(key, fields, paths, self.folder.durable)
        return parts

    def _groups(self, one: _Placed, copies: Callable[[Block], dict[str, Any]]) -> list[Group]:
        """Several, where the columns were copied by different jobs."""
        self._linked += (piece.path for piece in one.pieces if isinstance(piece, Linked))
        blocks = [copies(piece) for piece in one.pieces if isinstance(piece, Block)]
        together: dict[tuple[int, ...], list[tuple[str, str]]] = {}
        for name, stored in one.columns.items():
            together.setdefault(tuple(id(block[stored]) for block in blocks), []).append((name, stored))

        def parts_of(stored: str) -> tuple[Part, ...]:
            each = (
                [piece.part] if isinstance(piece, Linked) else copies(piece)[stored] for piece in one.pieces
            )
            return tuple(part for parts in each for part in parts)

        return [
            Group(columns=tuple(own), parts=parts_of(own[0][1]), numbers=one.numbers)
            for own in together.values()
        ]
