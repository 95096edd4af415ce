"""The output of one task as it grows: how far it has come, what it skipped, and when to stop."""

from __future__ import annotations

import bdb
import functools
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from mapper_workers.exceptions import format_traceback, summarise
from mapper_workers.protocol import BYTES_WRITTEN, ITEMS_WRITTEN, Call, Context
from mapper_workers.shipping.disk import SourceChanged

from ..errors import Failure
from ..results.writer import ShardWriter
from ..values.embedding import embedded
from ..values.facts import Facts
from ..values.kinds import has_media
from ..values.tables import Rows, TableBuilder, UnstorableRow
from .plan import Plan

FLUSH_SECONDS = 0.5


class CallTimedOut(TimeoutError):
    pass


class NotTheRowsFault(BaseException):
    """Carries an error that ends the task past the handlers that would blame the row in hand."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class RowFailed(Exception):
    def __init__(self, failure: Failure, cause: BaseException | None = None) -> None:
        self.failure = failure
        self.cause = cause

    @classmethod
    def by(cls, error: BaseException, row: int) -> RowFailed:
        if isinstance(error, UnstorableRow):
            return cls(Failure(row, "exception", f"SchemaError: {error}"), error)
        if isinstance(error, CallTimedOut):
            return cls(Failure(row, "timeout", str(error)), TimeoutError(str(error)))
        # The first frames are the loops that called the function.
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
            frames = frames.tb_next
        error = error.with_traceback(frames)
        kind = "memory" if isinstance(error, MemoryError) else "exception"
        return cls(Failure(row, kind, summarise(error), format_traceback(error)), error)  # type: ignore[arg-type]


def is_rows_fault(error: BaseException) -> bool:
    """False for what ends the job whichever row is in hand."""
    return not isinstance(error, KeyboardInterrupt | bdb.BdbQuit | SourceChanged | NotTheRowsFault)


class Terms(NamedTuple):
    """What the coordinator settles for one task."""

    max_skipped: int | None
    fatal_calls: Mapping[Call, Failure]
    """Calls that are known to kill a worker. They fail without being made."""
    concurrency: int
    """This worker's share of an async function's calls."""
    max_seconds: float = float("inf")
    max_bytes: float = float("inf")


class OpenSegment:
    def __init__(
        self,
        start: int,
        plan: Plan,
        terms: Terms,
        builder: TableBuilder,
        writer: ShardWriter,
        context: Context,
    ) -> None:
        self.start = self.reached = start
        self.plan = plan
        self.terms = terms
        self.builder = builder
        self.context = context
        self.skipped: list[Failure] = []
        self.first_cause: BaseException | None = None
        self.warn = functools.cache(context.warn)
        fields = (*builder.rules.source_fields.values(), *builder.rules.declared_fields.values())
        self._embeds = plan.stands_alone and any(has_media(field.type) for field in fields)
        self._writer = writer
        self._started_at = self._flushed_at = time.monotonic()
        self._first_step: tuple[int, float] | None = None
        self.drain: Callable[[], bool] = lambda: False
        """Called when it is time to stop. Returns True while started calls are still to be collected."""
        self._is_stopping = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def add(self, rows: Rows) -> None:
        for batch in self.builder.add(rows):
            for piece in embedded(batch, self.warn) if self._embeds else [batch]:
                self._writer.add(piece)

    def fail(self, failed: RowFailed) -> None:
        if not self.skipped:
            self.first_cause = failed.cause
        if self.plan.on_error != "skip":
            raise failed
        self.skipped.append(failed.failure)

    def savepoint(self) -> tuple[int, Facts]:
        return self._writer.savepoint(), self.builder.facts

    def roll_back(self, savepoint: tuple[int, Facts]) -> None:
        part_count, self.builder.facts = savepoint
        self._writer.roll_back(part_count)

    def advance(self, reached: int) -> bool:
        """Note that all rows before `reached` are dealt with. Returns whether to go on."""
        self.reached = reached
        now = time.monotonic()
        if self._first_step is None:
            self._first_step = (reached, self.seconds)
        elif reached > self._first_step[0]:
            first_stop, first_seconds = self._first_step
            pace = (self.seconds - first_seconds) / (reached - first_stop)
            self.context.warmup_seconds = max(0.0, first_seconds - pace * (first_stop - self.start))
        if now - self._flushed_at > FLUSH_SECONDS:
            self._writer.flush()
        if self._writer.is_flushed:
            self._flushed_at = now
            self.context.cell[ITEMS_WRITTEN] = reached - self.start
            self.context.cell[BYTES_WRITTEN] = self._writer.size
        allowed = self.terms.max_skipped
        self._is_stopping = self._is_stopping or (
            self.context.should_stop()
            or self.seconds > self.terms.max_seconds
            or self._writer.size > self.terms.max_bytes
            or (allowed is not None and len(self.skipped) > allowed)
        )
        return not self._is_stopping or self.drain()
