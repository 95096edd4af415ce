"""What a stored job gave for single rows of its input, and which job was the last version of a function."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..compute.stored_rows import StoredLots
from ..compute.strands import StoredRows
from ..errors import MapperError
from ..fs.interface import AnyPath
from ..plan.cache import namesakes_of
from ..plan.held import Held, held_in
from ..plan.kin import book_of
from ..plan.options import plan_of
from ..results.answers import books_of, kins_in
from ..results.layout import Layout
from ..results.records import Interval, Record
from ..sources.source import Indices, Source, as_array
from ..values.buffers import make_batch

MAX_SEARCHED_OUTPUTS = 50


class Outputs(NamedTuple):
    by_row: dict[int, pa.Table]
    """What each input row gave. Of a batch that gave another number of rows, the first has them all."""
    schema: pa.Schema
    passed: Set[str]
    records: list[Record]


def outputs_of(held: Held, source: Source, sample: Sequence[Interval], cache_dir: Path) -> Outputs:
    """Without the rows that it has not answered, or whose output cannot be told from their neighbours'."""
    rows, plan = np.concatenate([np.arange(*one) for one in sample] or [as_array(())]), plan_of(held.job)
    wanted = [
        (record, own)
        for record in held.records
        if len(
            own := _answered(
                record, rows[slice(*np.searchsorted(rows, [record.segment.start, record.segment.stop]))]
            )
        )
    ]
    stored = StoredLots([[record] for record, _ in wanted], held.layout, source, plan.rules(source.schema))
    by_row = {}
    for record, own in wanted:
        if (counts := _counts(record, held, plan.kind == "map", cache_dir)) is None:
            continue
        ends, view = np.cumsum(counts), record.segment.rows and stored.rows_of([record])
        for row in own.tolist():
            end, count = int(ends[row - record.segment.start]), int(counts[row - record.segment.start])
            batches = view.batches(end - count, end) if view and count else ()
            own_batches = [make_batch(stored.schema, one.num_rows, one.columns) for one in batches]
            by_row[row] = pa.Table.from_batches(own_batches, stored.schema)
    return Outputs(
        dict(sorted(by_row.items())), stored.schema, stored.passed, [record for record, _ in wanted]
    )


def _answered(record: Record, rows: Indices) -> Indices:
    edges = [row for run in record.runs for row in run[:2]]
    is_in_run = np.searchsorted(edges, rows, side="right") % 2 == 1
    answered: Indices = rows[is_in_run & ~np.isin(rows, [one.row for one in record.failures])]
    return answered


def _counts(record: Record, held: Held, is_map: bool, cache_dir: Path) -> Indices | None:
    """The output rows of each row in its range."""
    segment = record.segment
    counts = np.zeros(segment.stop - segment.start, np.int64)
    answered = _answered(record, np.arange(segment.start, segment.stop)) - segment.start
    if segment.passed:
        np.add.at(counts, as_array(StoredRows(held.layout, segment).origins), 1)
    elif is_map and segment.rows == len(answered):
        counts[answered] = 1
    elif len(counts) <= held.job.grid or not segment.rows:
        counts[answered[0]] = segment.rows
    else:
        page = book_of(held.job, held.layout.root, cache_dir).page(segment.token)
        section = page and page.section(is_by_batch=False)
        if (
            not section
            or len(section.answers) != len(answered)
            or segment.rows != section.answers["count"].sum()
        ):
            return None
        counts[answered] = section.answers["count"]
    return counts


def earlier_versions(trial: Held, output: AnyPath | None, cache_dir: Path) -> Iterator[Held]:
    """The stored jobs of a function of this name over the same input, the latest first."""
    books = sorted(
        (book for kin in kins_in(cache_dir) for book in books_of(cache_dir, kin)),
        key=lambda one: -one.started_ns,
    )
    # No store is asked, unless the caller names it.
    roots = (
        cover[0]
        for book in books[:MAX_SEARCHED_OUTPUTS]
        if (cover := book.cover()) and isinstance(cover[0], Path)
    )
    layouts = {
        one.root: one
        for one in (*namesakes_of(trial.job, cache_dir), *map(Layout, filter(None, [output, *roots])))
    }
    layouts.pop(trial.layout.root, None)
    found: list[Held] = []
    for layout in layouts.values():
        with contextlib.suppress(OSError, MapperError):
            found += (held for held in held_in(layout) if _is_version_of(held, trial))
    return iter(sorted(found, key=lambda held: -held.job.basis.started_ns))


def _is_version_of(held: Held, trial: Held) -> bool:
    ours, theirs = ((one.name, one.input.digest, plan_of(one).kind) for one in (trial.job, held.job))
    return ours == theirs


def differing_columns(old: pa.Table, new: pa.Table, passed: Set[str]) -> list[str] | None:
    """None if the two are the same. A column that one lacks is as good as null, and 1 is 1.0."""
    names = [name for name in dict.fromkeys([*new.column_names, *old.column_names]) if name not in passed]
    if old.num_rows != new.num_rows:
        return names

    def values(table: pa.Table, name: str) -> object:
        return table[name].to_pylist() if name in table.column_names else [None] * table.num_rows

    def differs(name: str) -> bool:
        if name in old.column_names and name in new.column_names and old[name].equals(new[name]):
            return False
        with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):  # Python has no value for it.
            before, after = values(old, name), values(new, name)
            return before != after and repr(before) != repr(after)  # The second is for NaN.
        return True

    return list(filter(differs, names)) or None
