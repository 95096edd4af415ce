"""Follow a source's columns through its views, to the files that hold their values."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..errors import MapperError
from ..fs.marks import change_time_of
from ..fs.paths import parse_path
from ..results.documents import Manifest
from ..results.layout import Layout
from ..results.segments import Part, digest_of
from ..values.metadata import tagged_fields
from .restore import input_files, without_locations
from .results import finished_manifest
from .shards import read_numbers
from .source import Indices, Source, as_array
from .views.beside import Beside
from .views.columns import Cast, Projection, has_layers
from .views.joined import Joined
from .views.rows import Selection

BLOCK_BYTES = 128 << 20
FEW_FILES = 128
SMALL_FILE_BYTES = 1 << 20
RUN_BYTES, RUN_FILES = 8 << 20, 512
"""Small files share a block until they come to about this much."""


class Linked(NamedTuple):
    """A shard, which never changes."""

    path: Path
    part: Part

    @property
    def rows(self) -> int:
        return self.part.rows


class Block(NamedTuple):
    """Rows that lie in no shard that can be linked, and must be copied."""

    source: Source
    start: int
    rows: int
    key: str | None
    """Differs whenever the values may, given the columns' names and types. None if no other job would want them."""


class Trace(NamedTuple):
    """Columns that lie in the same pieces."""

    columns: dict[str, str]
    """With their names in the pieces."""
    pieces: Sequence[Linked | Block]
    places: Callable[[], Indices] | None = None
    """Of the rows among those of the pieces. Made on demand, so that those of fifty steps are not held at once."""
    numbers: Linked | None = None
    """A file that holds just these places."""

    @property
    def rows_in_pieces(self) -> int:
        return sum(piece.rows for piece in self.pieces)

    def indices(self) -> Indices:
        return np.arange(self.rows_in_pieces) if self.places is None else self.places()

    def at(self, rows: range | Indices) -> "Trace":
        def places() -> Indices:
            wanted = as_array(rows)
            return wanted if self.places is None else self.places()[wanted]

        return Trace(self.columns, self.pieces, places)


def trace(source: Source, names: Sequence[str], can_link: Callable[[Path], bool]) -> list[Trace]:
    if not names:
        return []
    if isinstance(source, Selection):
        return [one.at(source.indices) for one in trace(source.inner, names, can_link)]
    if isinstance(source, Projection):
        wanted = set(names)
        new_names = {old: new for old, new in source.names.items() if new in wanted}
        return [
            one._replace(columns={new_names[old]: stored for old, stored in one.columns.items()})
            for one in trace(source.inner, list(new_names), can_link)
        ]
    if isinstance(source, Beside):
        own = ((part, set(part.schema.names)) for part in source.parts)
        return [one for part, has in own for one in trace(part, [n for n in names if n in has], can_link)]
    if isinstance(source, Cast):
        old, new = tagged_fields(source.inner.schema), tagged_fields(source.schema)
        same = {n for n in names if n in old and old[n].with_nullable(new[n].nullable).equals(new[n], True)}
        kept = trace(source.inner, [name for name in names if name in same], can_link)
        return kept + _as_blocks(source, [name for name in names if name not in same])
    if isinstance(source, Joined):
        return _end_to_end(source, [trace(part, names, can_link) for part in source.parts], names)
    return _of_result(source, names, can_link) or _as_blocks(source, names)


def _end_to_end(source: Source, parts: list[list[Trace]], names: Sequence[str]) -> list[Trace]:
    homes = [{name: number for number, one in enumerate(part) for name in one.columns} for part in parts]
    by_homes: dict[tuple[int, ...], dict[str, str]] = {}
    renamed = []
    for name in names:
        numbers = tuple(home[name] for home in homes)
        first, *others = {part[number].columns[name] for part, number in zip(parts, numbers, strict=True)}
        if others:
            renamed.append(name)
        else:
            by_homes.setdefault(numbers, {})[name] = first
    joined = []
    for numbers, columns in by_homes.items():
        run = [part[number] for part, number in zip(parts, numbers, strict=True)]
        places = functools.partial(_joined_places, run) if any(one.places for one in run) else None
        joined.append(Trace(columns, [piece for one in run for piece in one.pieces], places))
    return joined + _as_blocks(source, renamed)


def _joined_places(run: list[Trace]) -> Indices:
    starts = itertools.accumulate((one.rows_in_pieces for one in run), initial=0)
    return np.concatenate([one.indices() + start for one, start in zip(run, starts, strict=False)])


def _of_result(source: Source, names: Sequence[str], can_link: Callable[[Path], bool]) -> list[Trace]:
    description = source.describe()
    if description["kind"] != "result":
        return []
    layout, manifest = Layout(parse_path(description["path"])), None
    if isinstance(layout.root, Path) and can_link(layout.root):
        with contextlib.suppress(MapperError):
            manifest = finished_manifest(layout.root)
    if manifest is None or manifest.id != description["id"]:
        return []
    return (
        _groups_of(manifest, layout, names) if has_layers(source) else [_shards_of(manifest, layout, names)]
    )


def _shards_of(manifest: Manifest, layout: Layout, names: Sequence[str]) -> Trace:
    parts = [part for segment in manifest.segments for part in segment.parts]
    return Trace(
        {name: name for name in names}, [Linked(Path(str(layout.root), one.path), one) for one in parts]
    )


def _groups_of(manifest: Manifest, layout: Layout, names: Sequence[str]) -> list[Trace]:
    folder = str(layout.present_layers)

    def linked(part: Part) -> Linked:
        return Linked(Path(folder, part.path), part)

    traces, wanted = [], set(names)
    for group in manifest.layers.groups if manifest.layers else ():
        if columns := {name: stored for name, stored in group.columns if name in wanted}:
            numbers = linked(group.numbers) if group.numbers else None
            places = functools.partial(read_numbers, *numbers) if numbers else None
            traces.append(Trace(columns, list(map(linked, group.parts)), places, numbers))
    return traces


def _as_blocks(source: Source, names: Sequence[str]) -> list[Trace]:
    """A run's blocks do not depend on the other files, which may come and go."""
    if not names:
        return []
    description = source.describe()
    is_files = description["kind"] == "files"
    files = description["files"] if is_files else [{"rows": source.rows}]
    blocks, first_row, total_size = [], 0, max(sum(file.get("size", 1) for file in files), 1)
    for run in _runs(files):
        rows, size = sum(file["rows"] for file in run), sum(file.get("size", 1) for file in run)
        own = {**description, "files": run} if is_files else without_locations(description)
        identity = _identity(own, source, first_row, first_row + rows)
        blocks += blocks_of(source, first_row, rows, source.size * size // total_size, identity)
        first_row += rows
    return [Trace({name: name for name in names}, blocks)]


def identity_of(source: Source) -> object:
    """JSON that differs whenever the rows may. For the key of something that can be made again."""
    return _identity(without_locations(source.describe()), source, 0, source.rows)


def _identity(description: dict[str, Any], source: Source, start: int, stop: int) -> object:
    files = input_files(description)
    # Text is read from its conversion, which may be older than the file.
    return [
        description,
        list(map(change_time_of, files)),
        source.window(start, stop).paths() if files else [],
    ]


def _runs(files: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """Each file alone, unless it is a small one of many. A run ends by a path, so a new file moves no other end."""
    run: list[dict[str, Any]] = []
    for file in files:
        if len(files) <= FEW_FILES or file["size"] >= SMALL_FILE_BYTES:
            yield from filter(None, (run, [file]))
            run = []
            continue
        run.append(file)
        lot = xxhash.xxh32_intdigest(os.fsencode(file["path"]))
        if lot / 2**32 < file["size"] / RUN_BYTES + 1 / RUN_FILES:
            yield run
            run = []
    yield from filter(None, [run])


def blocks_of(source: Source, first_row: int, rows: int, size: int, identity: Any) -> list[Block]:
    # A power of two, so that an estimate that moves a little gives the same blocks.
    count = 1 << (size // BLOCK_BYTES).bit_length()
    edges = itertools.pairwise(sorted({rows * number // count for number in range(count + 1)}))
    return [
        Block(source, first_row + start, stop - start, identity and digest_of([identity, start, stop]))
        for start, stop in edges
    ]
