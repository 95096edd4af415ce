"""Decide which rows run next and what a failure means. Events in, instructions out: no I/O and no clock.

Every row is in exactly one of: a gap (to do), a running task, done, or given up. A span may take in rows that
pieces have already: its task passes over those.
"""

from __future__ import annotations

import bisect
import dataclasses
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mapper_workers.protocol import Call, Died, TaskStatus

from ..compute.plan import Plan
from ..compute.retrying import allowed_tries
from ..compute.share import Split
from ..errors import Failure

TARGET_SHARD_SECONDS = 10.0
MIN_SHARD_SECONDS = 0.1
SMALL_FILES_SECONDS = 0.25
"""Of work, that may be lost when one of the files that share a shard changes."""
WORTH_SPLITTING_SECONDS = 0.2
MIN_SECONDS_BEFORE_SPLIT = 0.1
SECONDS_A_COLUMN = 2e-3
"""A few times what each column adds to a shard, however few its rows. The pace counts that as theirs."""
FEW_FILE_EDGES = 256
"""Two for each file, where it ends within a batch. So many shards cost little."""


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def rows(self) -> int:
        return self.stop - self.start


class Policy(NamedTuple):
    workers: int
    plan: Plan
    shard_size: int | None = None
    """None follows the measured pace."""
    edges: Sequence[int] = ()
    """Rows, in order and on the grid, that no shard may cross."""
    file_edges: Sequence[int] = ()
    """The same, except that a shard takes in several of many files, where one would be too little work."""
    has_shares: bool = False
    """For calls that overlap: each worker gets an even share of all that is left, and an idle one half of one."""


@dataclass(frozen=True)
class WorkerFree:
    pass


class TaskEnded(NamedTuple):
    task_id: int
    reached: int
    seconds: float = 0.0
    skipped: int = 0
    failure: Failure | None = None
    columns: int = 0


class RowsFailed(NamedTuple):
    """In a task that goes on."""

    skipped: int
    given_up: Sequence[Failure]


class Shortened(NamedTuple):
    """A task has given back the rows from here on."""

    task_id: int
    stop: int


class SpanLost(NamedTuple):
    """Rows that were done must run again: they could not be committed."""

    span: Span
    skipped: int = 0


class Heartbeat(NamedTuple):
    statuses: Mapping[int, TaskStatus]
    has_spare_worker: bool


@dataclass(frozen=True)
class Halt:
    pass


class Run(NamedTuple):
    task_id: int
    span: Span
    fatal_calls: Mapping[Call, Failure]
    max_errors: int | None


class Interrupt(NamedTuple):
    task_id: int


class Tell(NamedTuple):
    task_id: int
    note: Any


Stimulus = WorkerFree | TaskEnded | RowsFailed | Shortened | Died | SpanLost | Heartbeat | Halt
Instruction = Run | Interrupt | Tell


class _Gap(NamedTuple):
    span: Span
    is_suspect: bool = False
    """It runs as it is, in a new worker, so that a death there is its own doing."""


@dataclass
class _Running:
    span: Span
    is_interrupted: bool = False
    last_move: tuple[int, float] | None = None
    """The position at which the task was last seen to have moved, and when."""
    seconds_a_row: float = 0.0
    times_asked: int = 0


class Scheduler:
    def __init__(self, spans: Iterable[Span], policy: Policy, skipped: int = 0) -> None:
        self.policy, self._plan = policy, policy.plan
        self.skipped = skipped
        self.failures: list[Failure] = []
        """Of rows that were given up, not skipped."""
        self.is_halted = False
        self.done_rows = self._gap_rows = 0
        self._gaps: list[_Gap] = []
        self._running: dict[int, _Running] = {}
        self._task_ids = itertools.count()
        self._rows_a_second: float | None = None
        self._column_seconds = 0.0
        self._deaths: Counter[Call] = Counter()
        self._fatal_calls: dict[int, dict[Call, Failure]] = {}
        self._concurrency = policy.workers
        self._calm_tasks, self._patience_tasks = 0, 1
        for span in spans:
            self._queue(span)

    @property
    def most_tasks(self) -> int:
        """How many could run at once, as things stand."""
        unit = self.policy.shard_size or self._plan.grid
        wanted = sum(math.ceil(gap.span.rows / unit) for gap in self._gaps)
        return min(wanted + len(self.policy.edges) + len(self.policy.file_edges), self.policy.workers)

    @property
    def wants_worker(self) -> bool:
        return bool(self._gaps) and not self.is_halted and len(self._running) < self._concurrency

    @property
    def wants_fresh_worker(self) -> bool:
        return self._gaps[0].is_suspect

    @property
    def is_over(self) -> bool:
        return not self._running and (self.is_halted or not self._gaps)

    @property
    def has_too_many_errors(self) -> bool:
        limit = self._plan.error_limit
        return limit is not None and self.skipped + len(self.failures) > limit

    @property
    def running(self) -> Collection[int]:
        return self._running.keys()

    def span_of(self, task_id: int) -> Span:
        return self._running[task_id].span

    def handle(self, event: Stimulus) -> list[Instruction]:
        match event:
            case WorkerFree():
                return [self._start_next()] if self.wants_worker else []
            case Heartbeat():
                return self._split_share(event) if self.policy.has_shares else self._split_straggler(event)
            case TaskEnded():
                self._task_ended(event)
            case RowsFailed(skipped, given_up):
                self.skipped += skipped
                for failure in given_up:
                    self._give_up(failure)
            case Shortened(task_id, stop):
                task = self._running[task_id]
                self._queue(Span(stop, task.span.stop))
                task.span = Span(task.span.start, stop)
            case Died():
                self._worker_died(event)
            case SpanLost(span, skipped):
                self.done_rows -= span.rows
                self.skipped -= skipped
                self._queue(span)
            case Halt():
                self.is_halted = True
        self.is_halted |= self.has_too_many_errors
        return self._interrupt(self._running) if self.is_halted else []

    def _queue(self, span: Span, is_suspect: bool = False) -> None:
        if span.rows:
            heapq.heappush(self._gaps, _Gap(span, is_suspect))
            self._gap_rows += span.rows

    def _interrupt(self, task_ids: Iterable[int]) -> list[Instruction]:
        fresh = [task_id for task_id in task_ids if not self._running[task_id].is_interrupted]
        for task_id in fresh:
            self._running[task_id].is_interrupted = True
        return [Interrupt(task_id) for task_id in fresh]

    def _start_next(self) -> Run:
        wanted = self._next_size()
        gap, is_suspect = heapq.heappop(self._gaps)
        self._gap_rows -= gap.rows
        span = (
            gap
            if is_suspect
            else Span(gap.start, self._stop_at_edge(gap.start, min(gap.start + wanted, gap.stop)))
        )
        self._queue(Span(span.stop, gap.stop))
        task_id = next(self._task_ids)
        self._running[task_id] = _Running(span)
        limit = self._plan.error_limit
        # Calls are condemned only in a batch that then runs as a gap of its own.
        fatal_calls = dict(self._fatal_calls.get(span.start, {}))
        return Run(
            task_id, span, fatal_calls, None if limit is None else limit - self.skipped - len(self.failures)
        )

    def _rows_worth(self, seconds: float) -> float:
        return (self._rows_a_second or 0) * max(seconds, self._column_seconds)

    def _stop_at_edge(self, start: int, stop: int) -> int:
        edges, files = self.policy.edges, self.policy.file_edges
        edge, file = bisect.bisect_right(edges, start), bisect.bisect_right(files, start)
        if len(files) > FEW_FILE_EDGES:
            reach = min(start + self._rows_worth(SMALL_FILES_SECONDS), stop)
            file = max(file, bisect.bisect_right(files, reach) - 1)
        return min([stop, *edges[edge : edge + 1], *files[file : file + 1]])

    def _next_size(self) -> int:
        rows: float | None = self.policy.shard_size
        if rows is None:
            # Half an even share leaves work to even out the end, however the cost of rows varies.
            rows = self._gap_rows / (2 * self._concurrency)
            if (pace := self._rows_a_second) is not None:
                rows = max(min(rows, pace * TARGET_SHARD_SECONDS), self._rows_worth(MIN_SHARD_SECONDS))
            even_share = self._gap_rows / (self._concurrency - len(self._running))
            rows = even_share if self.policy.has_shares else min(rows, even_share)
        return max(1, math.ceil(rows / self._plan.grid)) * self._plan.grid

    def _batch_at(self, row: int, within: Span) -> Span:
        start = row - row % self._plan.grid
        return Span(start, min(start + self._plan.grid, within.stop))

    def _task_ended(self, event: TaskEnded) -> None:
        span = self._running.pop(event.task_id).span
        done = event.reached - span.start
        self.done_rows += done
        self.skipped += event.skipped
        if done and event.seconds > 0:
            self._rows_a_second = done / event.seconds
            self._column_seconds = event.columns * SECONDS_A_COLUMN
        rest = Span(event.reached, span.stop)
        if event.failure is not None:
            batch = self._batch_at(event.reached, span)
            self._give_up(event.failure)
            rest = Span(batch.stop, span.stop)
        self._queue(rest)
        self._calm_tasks += 1
        if self._concurrency < self.policy.workers and self._calm_tasks >= self._patience_tasks:
            self._concurrency, self._calm_tasks = self._concurrency + 1, 0

    def _give_up(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.is_halted |= self._plan.on_error != "defer"

    def _worker_died(self, event: Died) -> None:
        span = self._running.pop(event.task_id).span
        if event.kind == "evicted":
            # Each relapse waits twice as long before trying more workers again.
            self._concurrency = max(1, min(self._concurrency - 1, len(self._running)))
            self._calm_tasks, self._patience_tasks = 0, self._patience_tasks * 2
            self._queue(span)
            return
        call, grid = event.call or Call(span.start, span.rows, span.rows), self._plan.grid
        first, last = (self._batch_at(row, span) for row in (call.position, call.position + call.extent - 1))
        suspects = Span(max(first.start, span.start), last.stop)
        if suspects.rows <= 0:  # It gave its rows back, or died as its cell was being written.
            self._queue(span)
            return
        self._queue(Span(span.start, suspects.start))
        self._queue(Span(suspects.stop, span.stop))
        if suspects.rows > grid:
            # No call was in hand, or several were. Halving finds the row that kills a worker, if any does.
            middle = suspects.start + math.ceil(suspects.rows / grid / 2) * grid
            self._queue(Span(suspects.start, middle), is_suspect=True)
            self._queue(Span(middle, suspects.stop), is_suspect=True)
        else:
            self._blame(call, suspects, event)

    def _blame(self, call: Call, batch: Span, event: Died) -> None:
        assert event.kind != "evicted"
        self._deaths[call] += 1
        if self._deaths[call] < allowed_tries(self._plan, event.kind):
            self._queue(batch, is_suspect=True)
            return
        failure = Failure(call.position, event.kind, event.message, event.stack)
        if self._plan.on_error == "skip" and call not in self._fatal_calls.setdefault(batch.start, {}):
            # A worker must still run the batch: to record the failure, and to save its other rows.
            self._fatal_calls[batch.start][call] = failure
            del self._deaths[call]
            self._queue(batch, is_suspect=True)
        else:
            self._give_up(dataclasses.replace(failure, row=batch.start))

    def _is_short_of_work(self, beat: Heartbeat) -> bool:
        return not self._gaps and beat.has_spare_worker and len(self._running) < self._concurrency

    def _split_share(self, beat: Heartbeat) -> list[Instruction]:
        """The largest first, and then each in turn: all that one has left may be in pieces already."""
        if self.is_halted or not self._is_short_of_work(beat):
            return []
        order = [
            (task.times_asked, -rows_left, task_id)
            for task_id, status in beat.statuses.items()
            if (task := self._running.get(task_id)) and (call := status.call)
            if (rows_left := task.span.stop - call.position - call.extent) > 0
        ]
        if not order:
            return []
        self._running[task_id := min(order)[2]].times_asked += 1
        return [Tell(task_id, Split())]

    def _split_straggler(self, beat: Heartbeat) -> list[Instruction]:
        """With nothing left to hand out, take back the rest of the task that would finish last."""
        if self.policy.shard_size is not None:
            return []
        left = {
            task_id: self._seconds_left(self._running[task_id], status)
            for task_id, status in beat.statuses.items()
            if task_id in self._running
        }
        is_splitting = any(task.is_interrupted for task in self._running.values())
        if is_splitting or not self._is_short_of_work(beat):
            return []
        slowest = max(left, key=left.__getitem__, default=None)
        return self._interrupt(
            [slowest] if slowest is not None and left[slowest] > WORTH_SPLITTING_SECONDS else []
        )

    def _seconds_left(self, task: _Running, status: TaskStatus) -> float:
        if status.call is None:
            return 0.0
        position = status.call.position
        # The recent pace, not the average: rows may have become dearer on the way.
        last_position, last_seconds = task.last_move or (task.span.start, 0.0)
        if position > last_position:
            task.seconds_a_row = (status.seconds - last_seconds) / (position - last_position)
            task.last_move = (position, status.seconds)
        else:
            task.seconds_a_row = max(task.seconds_a_row, (status.seconds - last_seconds) / self._plan.grid)
        rows_left = task.span.stop - self._batch_at(position, task.span).stop
        is_under_way = status.seconds >= max(MIN_SECONDS_BEFORE_SPLIT, self._column_seconds)
        return rows_left * task.seconds_a_row if is_under_way else 0.0
