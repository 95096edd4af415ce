"""Take a task through its rows one call at a time: how far it has come, when to hand in, and when to stop.

The calls are made on the task's own thread. A second one hands in the answers that a long call would hold back.
"""

from __future__ import annotations

import bisect
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from mapper_workers.protocol import (
    ATTEMPT,
    BETWEEN_CALLS,
    BYTES_WRITTEN,
    ITEMS_WRITTEN,
    POSITION,
    STOP_WANTED,
)

from .gate import Gate, Stopped
from .plan import SAVE_VERSION
from .retrying import Outcome, Tries
from .segment import OpenSegment
from .strands import Numbers

FLUSH_SECONDS = 0.5
POLL_SECONDS = 0.05
LONG_CALL_SECONDS = 0.3
SLOW_CALL_SECONDS = 1e-3
SMALL_OUTPUT_BYTES_A_SECOND = 1 << 20
"""What is handed in early is written again when pieces are joined. So little costs under a hundredth of the time."""


class InOrder:
    def __init__(
        self, span: range, todo: Numbers, segment: OpenSegment, hand_in: Callable[[int, bool], None]
    ) -> None:
        """`hand_in` closes the segment at a row, and begins the next. It is told whether a call is under way."""
        self._span, self._todo, self._segment, self._hand_in = span, todo, segment, hand_in
        self._plan, self._terms, self._context = segment.plan, segment.terms, segment.context
        self._gate = Gate(self._plan.rate_limit is not None, self._terms.held_seconds, self._context.say)
        self._started_at = self._flushed_at = self._kept_at = time.monotonic()
        self._cpu_when_kept = time.process_time()
        self._first_step: tuple[int, float] | None = None
        self._lock = threading.Lock()
        """Over the segment. The task's thread holds it except during calls."""
        self._calling: tuple[float, Callable[[], None]] | None = None
        """Since when; and how to store the results that are held."""
        self._error: BaseException | None = None
        self.is_whole = False
        """Whether the segment can be handed in. A Ctrl-C in the caller's own process may strike anywhere."""

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started_at

    @property
    def done(self) -> int:
        """Of the rows to run."""
        return bisect.bisect_right(self._todo, self._segment.last_row)

    @property
    def reached(self) -> int:
        """Where the first call starts that is not dealt with."""
        if (done := self.done) == len(self._todo):
            return self._span.stop
        return (row := int(self._todo[done])) - row % self._plan.grid

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        is_over = threading.Event()
        keeper = threading.Thread(target=self._keep, args=(is_over,), name="mapper-keeper", daemon=True)
        with self._lock, contextlib.suppress(Stopped):
            if len(self._todo) > self._plan.grid:
                keeper.start()
            try:
                yield
            finally:
                is_over.set()  # Before it can have the lock.

    @contextlib.contextmanager
    def calling(self, store: Callable[[], None] = lambda: None, pause: float = 0.0) -> Iterator[float]:
        """Around calls of the function. `store` is for the results that they have given so far. Gives the time."""
        self._calling = time.monotonic(), store
        try:
            with self._unlocked():
                self._wait(pause, takes_turn=False)
                yield time.monotonic()
        except (Stopped, KeyboardInterrupt):
            if not self._error:
                store()
                self.is_whole = True
            raise

    @contextlib.contextmanager
    def _unlocked(self) -> Iterator[None]:
        self._lock.release()
        try:
            yield
        finally:
            self._context.cell[POSITION] = BETWEEN_CALLS
            self._lock.acquire()
            self._calling = None
            if self._error:
                raise self._error

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Within a call that writes to the segment itself."""
        with self._lock:
            if self._error:
                raise Stopped
            try:
                yield
            except KeyboardInterrupt as interrupt:
                self._error = interrupt
                raise

    def paced(self, call: Callable[..., Any]) -> Callable[..., Any]:
        cell = self._context.cell

        def at_its_turn(*arguments: Any) -> Any:
            position, cell[POSITION] = cell[POSITION], BETWEEN_CALLS
            self._wait(0.0, takes_turn=True)
            cell[POSITION] = position
            return call(*arguments)

        return at_its_turn if self._plan.rate_limit else call

    def _wait(self, pause: float, takes_turn: bool) -> None:
        gate, began_at, delay = self._gate, time.monotonic(), 0.0
        while True:
            for note in self._context.hear(min(delay, POLL_SECONDS)):
                gate.hear(note)
            if gate.is_closed:
                raise Stopped
            if (delay := began_at + pause - time.monotonic()) <= 0:
                delay = gate.delay(1) if takes_turn else gate.seconds_held
            if not delay:
                break
        self._segment.waited_seconds += (time.monotonic() - began_at) * takes_turn

    def retried(self, outcome: Outcome, attempt: Callable[[], Outcome]) -> Outcome:
        """Goes on from the outcome of a first try."""
        tries = Tries(self._plan, self._gate, outcome)
        while (pause := tries.pause()) is not None:
            self._context.cell[ATTEMPT] += 1  # The watchdog then times the call afresh.
            with self.calling(pause=pause):
                pass
            tries.outcome = attempt()
        return tries.outcome

    def advance(self) -> bool:
        """After each step. Returns whether to go on."""
        segment, terms, cell, now = self._segment, self._terms, self._context.cell, time.monotonic()
        done, reached, writer = self.done, self.reached, segment.writer
        if self._first_step is None:
            self._first_step = (done, self.seconds - segment.waited_seconds)
        elif done > self._first_step[0]:
            first_done, first_seconds = self._first_step
            pace = (self.seconds - first_seconds) / (done - first_done)
            self._context.warmup_seconds = max(0.0, first_seconds - pace * first_done)
        if now - self._flushed_at > FLUSH_SECONDS:
            writer.flush()
        if writer.is_flushed:
            self._flushed_at = now
            cell[ITEMS_WRITTEN], cell[BYTES_WRITTEN] = reached - segment.start, writer.size
        if (
            self._context.should_stop()
            or self.seconds > terms.max_seconds
            or reached - self._span.start >= terms.max_rows
            or segment.notebook.noted >= terms.max_noted
            or writer.size > terms.max_bytes
            or segment.has_too_many_errors
        ):
            return False
        if done < len(self._todo) and self._is_due(now, 0.0):
            self._keep_now(is_in_call=False)
        return True

    def _is_due(self, now: float, seconds_in_call: float) -> bool:
        """Whether the answers are old enough to hand in, and dear enough for what that costs."""
        segment, age = self._segment, now - self._kept_at
        if age < self._terms.keep_seconds or self._plan.version == SAVE_VERSION:
            return False
        seconds = segment.call_seconds + seconds_in_call
        is_waiting = seconds - (time.process_time() - self._cpu_when_kept) > age / 2
        is_small = segment.writer.size < SMALL_OUTPUT_BYTES_A_SECOND * age
        is_slow = seconds >= SLOW_CALL_SECONDS * segment.calls
        return bool(self._plan.rate_limit) or (is_slow and (is_waiting or is_small))

    def _keep_now(self, is_in_call: bool) -> None:
        if (reached := self.reached) > self._segment.start:
            self._kept_at, self._cpu_when_kept = time.monotonic(), time.process_time()
            self._hand_in(reached, is_in_call)

    def _keep(self, is_over: threading.Event) -> None:
        cell, timeout = self._context.cell, self._plan.timeout or math.inf
        while not is_over.wait(min(2 * POLL_SECONDS, timeout / 4)):
            with self._lock:
                if is_over.is_set() or self._calling is None or self._error:
                    continue
                seconds = (now := time.monotonic()) - self._calling[0]
                is_near_its_end = seconds > max(timeout / 2, 1.5 * POLL_SECONDS)
                if is_near_its_end or (
                    seconds > LONG_CALL_SECONDS and (cell[STOP_WANTED] or self._is_due(now, seconds))
                ):
                    try:
                        self._calling[1]()
                        self._keep_now(is_in_call=True)
                    except BaseException as error:
                        self._error = error
