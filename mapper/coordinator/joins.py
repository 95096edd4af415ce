"""Join the pieces that tasks hand in every second into segments of a good size."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from typing import NamedTuple

from ..compute.rewriting import RewriteTask, Rewritten
from ..results.answers import Book, joined_page, new_token
from ..results.layout import Layout
from ..results.records import Record, clusters, places_of, range_of
from ..results.segments import RowRun, Segment
from ..values.facts import Facts
from .ledger import Ledger

SMALL_BYTES = 1 << 20
"""A segment of less, such as one that fills a gap, goes with the pieces beside it."""
JOINED_BYTES = 32 << 20
JOINED_ROWS = 1 << 16
"""The caller of a later job holds one page of keys at a time."""
JOINED_READS = 24
"""Records of files. A change to any of them makes the whole segment stale."""
WORTH_JOINING_EARLY = 16
MAX_JOINED_EARLY = 64
"""Both in pieces."""


class Fences(NamedTuple):
    """What keeps neighbours apart."""

    shard_rows: int | None
    edges: Sequence[int]

    def are_between(self, first: int, last: int) -> bool:
        shard = self.shard_rows
        is_other_shard = shard is not None and first // shard != last // shard
        return is_other_shard or bisect.bisect_right(self.edges, first) != bisect.bisect_right(
            self.edges, last
        )

    def cut(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """At the edges."""
        inside = self.edges[bisect.bisect_right(self.edges, start) : bisect.bisect_left(self.edges, stop)]
        return itertools.pairwise([start, *inside, stop])


def groups_in(records: Sequence[Record], fences: Fences) -> list[list[Record]]:
    """Those to be joined: any whose ranges overlap, and neighbouring pieces that are small together."""
    return [group for group in _groups(records, fences) if group[1:] and _are_pieces(group)]


def _are_pieces(records: Sequence[Record]) -> bool:
    return any(one.is_piece or one.segment.missing for one in records)


def _groups(records: Sequence[Record], fences: Fences) -> Iterator[list[Record]]:
    group: list[Record] = []
    start = stop = size = 0
    reads: set[str] = set()
    for cluster in clusters(records):
        low, high = range_of(cluster)
        own_size = sum(one.segment.size - one.segment.linked for one in cluster)
        own_reads = {name for one in cluster for name in one.segment.reads or ()}
        is_loose = _are_pieces(cluster) or sum(one.segment.size for one in cluster) < SMALL_BYTES
        if not (
            group
            and is_loose
            and low == stop
            and size + own_size <= JOINED_BYTES
            and high - start <= JOINED_ROWS
            and len(reads | own_reads) <= max(JOINED_READS, len(reads))
            and _kind_of(group[-1].segment) == _kind_of(cluster[0].segment)
            and not fences.are_between(start, high - 1)
        ):
            yield group
            group, start, size, reads = [], low, 0, set()
        if is_loose:
            group += cluster
            stop, size, reads = high, size + own_size, reads | own_reads
    yield group


def _kind_of(segment: Segment) -> object:
    return segment.fingerprint, segment.on_promise, segment.reads is None


def _joined_runs(records: Sequence[Record], start: int) -> tuple[RowRun, ...]:
    runs: list[RowRun] = []
    for low, high, rows in sorted(run for record in records for run in record.runs):
        before = runs.pop() if runs and runs[-1][1] == low - start else (low - start, 0, 0)
        runs.append((before[0], high - start, before[2] + rows))
    return tuple(runs)


def enter_rewritten(records: Sequence[Record], result: Rewritten, ledger: Ledger, book: Book) -> None:
    """In place of the segments that it was made of."""
    segments, (start, stop) = [record.segment for record in records], range_of(records)
    facts = functools.reduce(Facts.merge, (Facts.unpack(one.facts) for one in segments), result.facts)
    failures = tuple(sorted((one for record in records for one in record.failures), key=lambda one: one.row))
    segment = dataclasses.replace(segments[0], facts=facts.pack(), given=result.given)
    if records[1:]:
        missing, token = stop - start - sum(one.input_rows for one in segments), new_token(start)
        pages = [
            (book.page(one.token), places) for one, places in zip(segments, places_of(records), strict=True)
        ]
        if page := joined_page(pages, start, start if missing else stop):
            book.add(token, page.to_bytes())
        is_known = all(one.segment.runs or not one.failures or not one.runs for one in records)
        reads = [one.reads for one in segments if one.reads is not None]
        segment = dataclasses.replace(
            segment,
            start=start,
            stop=stop,
            missing=missing,
            runs=_joined_runs(records, start) if missing or (failures and is_known) else (),
            reads=tuple(dict.fromkeys(name for own in reads for name in own)) if reads else None,
            variables=tuple(sorted({pair for one in segments for pair in one.variables})),
            token=token if page else "",
            reused=sum(one.reused for one in segments),
            on_promise=any(one.on_promise for one in segments),
        )
    ledger.commit(segment, result.written, failures, is_piece=any(one.is_piece for one in records))


class EarlyJoins:
    """While the workers are busy with calls, a thread of the caller keeps the pieces of a long job few."""

    def __init__(
        self, ledger: Ledger, book: Book, fences: Fences, task_for: Callable[[Sequence[Record]], RewriteTask]
    ) -> None:
        self._ledger, self._book, self._bounds, self._task_for = ledger, book, fences, task_for
        self._thread = futures.ThreadPoolExecutor(1, "mapper-join")
        self._running: tuple[Sequence[Record], RewriteTask, futures.Future[object]] | None = None
        self._waiting: list[list[Record]] = []
        self._looked_at_count = 0
        self._has_failed = False

    def tick(self) -> None:
        if self._running and self._running[2].done():
            (records, _, future), self._running = self._running, None
            # What went wrong will come again in the last join, which reports it.
            result = None if future.exception() else future.result()
            self._has_failed |= not isinstance(result, Rewritten)
            if isinstance(result, Rewritten) and all(map(self._ledger.has, records)):
                enter_rewritten(records, result, self._ledger, self._book)
        if self._running or self._has_failed:
            return
        if not self._waiting and self._ledger.pieces_seen >= self._looked_at_count + WORTH_JOINING_EARLY:
            self._looked_at_count = self._ledger.pieces_seen
            groups = groups_in(self._ledger.records, self._bounds)
            self._waiting = [
                one for one in map(self._youngest, groups) if len(one) >= WORTH_JOINING_EARLY // 2
            ]
        if self._waiting:
            task = self._task_for(records := self._waiting.pop())
            self._running = records, task, self._thread.submit(task.run, None)

    def _youngest(self, group: list[Record]) -> list[Record]:
        """Without any that outweighs the rest, so that a row is written again only as its segment doubles."""
        records = sorted(filter(self._ledger.is_committed, group), key=lambda one: one.segment.input_rows)
        del records[MAX_JOINED_EARLY:]
        while records and 2 * records[-1].segment.input_rows > sum(one.segment.input_rows for one in records):
            records.pop()
        is_light = sum(one.segment.size for one in records) <= JOINED_BYTES
        return sorted(records, key=lambda one: one.segment.start) if is_light else []

    def close(self) -> None:
        self._thread.shutdown()
        if self._running:
            _, task, future = self._running
            result = None if future.exception() else future.result()
            written = result.written if isinstance(result, Rewritten) else None
            for part in filter(None, (*written.parts, written.numbers)) if written else ():
                Layout(task.destination.root).uncommitted(part.path).unlink(missing_ok=True)
