"""The output of one task as it grows: how far it has come, what it skipped, and when to stop."""

from __future__ import annotations

import bdb
import random
import time
from dataclasses import dataclass

from ..errors import Failure
from ..store.writer import ShardWriter
from ..values.tables import Rows, TableBuilder, UnstorableRow
from ..workers.exceptions import format_traceback, summarise
from ..workers.protocol import ATTEMPT, BYTES_WRITTEN, ITEMS_WRITTEN, Context
from ..workers.shipping.disk import SourceChanged
from .spec import ErrorPolicy

FLUSH_SECONDS = 0.5
FIRST_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 10.0


class RowFailed(Exception):
    def __init__(self, failure: Failure, cause: BaseException | None = None) -> None:
        self.failure = failure
        self.cause = cause

    @classmethod
    def by(cls, error: BaseException, row: int) -> RowFailed:
        if isinstance(error, UnstorableRow):
            return cls(Failure(row, "exception", f"SchemaError: {error}"), error)
        # The first frame is the loop that called the function.
        error = error.with_traceback(getattr(error.__traceback__, "tb_next", None) or error.__traceback__)
        kind = "memory" if isinstance(error, MemoryError) else "exception"
        return cls(Failure(row, kind, summarise(error), format_traceback(error)), error)  # type: ignore[arg-type]


def is_rows_fault(error: BaseException) -> bool:
    """False for what ends the job whichever row is in hand."""
    return not isinstance(error, KeyboardInterrupt | bdb.BdbQuit | SourceChanged)


@dataclass(frozen=True)
class ShardLimits:
    seconds: float = float("inf")
    size: float = float("inf")


class Shard:
    def __init__(
        self,
        start: int,
        builder: TableBuilder,
        writer: ShardWriter,
        policy: ErrorPolicy,
        limits: ShardLimits,
        context: Context,
    ) -> None:
        self.start = self.reached = start
        self.builder = builder
        self.policy = policy
        self.context = context
        self.skipped: list[Failure] = []
        self.first_cause: BaseException | None = None
        self._writer = writer
        self._limits = limits
        self._started_at = self._flushed_at = time.monotonic()
        self._first_step: tuple[int, float] | None = None
        self._jitter = random.Random()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    def add(self, rows: Rows) -> None:
        for batch in self.builder.add(rows):
            self._writer.add(batch)

    def fail(self, failed: RowFailed) -> None:
        if not self.skipped:
            self.first_cause = failed.cause
        if not self.policy.skips:
            raise failed
        self.skipped.append(failed.failure)

    def back_off(self, attempt: int) -> None:
        self.context.cell[ATTEMPT] += 1
        pause = min(FIRST_BACKOFF_SECONDS * 2 ** min(attempt - 1, 10), MAX_BACKOFF_SECONDS)
        time.sleep(pause * self._jitter.uniform(1, 1.5))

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
        allowed = self.policy.max_skipped
        return not (
            self.context.should_stop()
            or self.seconds > self._limits.seconds
            or self._writer.size > self._limits.size
            or (allowed is not None and len(self.skipped) > allowed)
        )
