"""Many calls in flight at once, on the worker's event loop: those of an `async def`, or a plain one's on threads.

Answers come in any order. Nothing waits for a slow one but the end of the task.
"""

import asyncio
import functools
import inspect
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures

from mapper_workers.protocol import ATTEMPT, BETWEEN_CALLS, COUNT, EXTENT, IN_FLIGHT, POSITION, Call

from .gate import WIND_DOWN_SECONDS, Gate, Halted, Stopped
from .retrying import Attempt, Outcome, Tries
from .segment import CallTimedOut, OpenSegment, is_rows_fault
from .share import Answer, Share, Split, Unit
from .threads import Threads

BEAT_SECONDS = 0.1
MAX_HELD_BYTES = 24 << 20
MAX_LOST_SHARE = 0.25
"""Of the lanes, to calls that timed out and would not end. Past it, the worker makes way for a new one."""
WARM_UP_SECONDS = 2.0


@functools.cache
def _event_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One a process, so that a client which the function keeps stays usable. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mapper-async", daemon=True).start()
    return loop


class Overlap:
    """The public methods are for other threads, and the rest runs on the loop."""

    def __init__(self, units: Iterator[Sequence[Unit]], share: Share, segment: OpenSegment) -> None:
        self.error: BaseException | None = None
        """The first that ends the task, whichever row it came with."""
        self.is_halted = False
        """Whether the job is about to end."""
        self._units, self._share = units, share
        self._plan, self._terms, self._context = segment.plan, segment.terms, segment.context
        self._loop, self._threads = _event_loop(os.getpid()), Threads()
        self._gate = Gate(self._plan.rate_limit is not None, self._terms.held_seconds, self._context.say)
        self._lanes: dict[asyncio.Task[None], tuple[Call, float]] = {}
        """In row order, each with its latest call and when it began."""
        self._lost: set[asyncio.Future[Outcome]] = set()
        self._at_gate: deque[asyncio.Future[None]] = deque()
        self._gate_timer: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._answers: deque[Answer] = deque()
        self._bytes_given = self._bytes_taken = self._failures = 0
        self._is_cancelled = False
        self.began_at = time.monotonic()
        """No call in flight began before this."""

    def start(self) -> futures.Future[None]:
        if torch := sys.modules.get("torch"):  # Its grad mode is a setting of each thread.
            self._loop.call_soon_threadsafe(torch.set_grad_enabled, torch.is_grad_enabled())
        return asyncio.run_coroutine_threadsafe(self._run(), self._loop)

    @property
    def held_bytes(self) -> int:
        return self._bytes_given - self._bytes_taken

    def pass_answers(self, keep: Callable[[list[Answer]], None]) -> int:
        """Those that have come since the last time. Returns their number."""
        keep(answers := [self._answers.popleft() for _ in range(len(self._answers))])
        self._bytes_taken += sum(one.settled.size for one in answers)
        self._loop.call_soon_threadsafe(self._changed.set)
        return len(answers)

    def hear(self, note: object) -> None:
        self._loop.call_soon_threadsafe(self._hear, note)

    def wind_down(self) -> None:
        """Begin no more rows."""
        self._loop.call_soon_threadsafe(self._wind_down)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._cancel)

    def _hear(self, note: object) -> None:
        if isinstance(note, Split):
            self._share.split()
            self._changed.set()
        elif isinstance(note, Halted):
            self._halt()
            self._loop.call_later(note.seconds, self._cancel)
        else:
            self._gate.hear(note)
            self._admit()

    def _wind_down(self) -> None:
        self._share.give_back()
        self._changed.set()

    def _halt(self) -> None:
        self.is_halted = self._gate.is_closed = True
        self._share.close(is_cut_short=True)
        self._changed.set()
        self._admit()

    def _cancel(self) -> None:
        self._halt()
        self._is_cancelled = True
        for lane in self._lanes:
            lane.cancel()
        self._lanes.clear()  # One that ignores this must not hold the task.

    async def _run(self) -> None:
        beats = asyncio.create_task(self._beat())
        try:
            try:
                await self._dispatch()
            except Exception as error:  # The input could not be read.
                self._fail(error)
            await self._until(lambda: not self._lanes)
        finally:
            beats.cancel()
            self._threads.close()
            self._context.is_spent = bool(self._lost)

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _dispatch(self) -> None:
        share, lanes, next_units = (
            self._share,
            self._terms.concurrency,
            functools.partial(next, self._units, ()),
        )

        def has_room() -> bool:
            is_free = len(self._lanes) + len(self._lost) < lanes and self.held_bytes < MAX_HELD_BYTES
            return is_free or share.is_over

        while not share.is_over and (units := await self._threads.run(next_units)):
            for unit in units:
                await self._until(has_room)
                if (block := share.begin(unit.call)) is None:
                    return
                is_cold, self._context.payload.is_cold = self._context.payload.is_cold, False
                lane = asyncio.create_task(self._settle(unit, block, is_cold))
                self._lanes[lane] = unit.call, time.monotonic()
                self._show()
                if is_cold and self._plan.is_trial:  # Or what it sets up would be timed in every other call.
                    await asyncio.wait([lane], timeout=WARM_UP_SECONDS)
        share.close()

    async def _beat(self) -> None:
        """Shows the watchdog that no call blocks the loop."""
        while True:
            self._context.cell[ATTEMPT] += 1
            self.began_at = next(iter(self._lanes.values()), (None, time.monotonic()))[1]
            if len(self._lost) >= max(MAX_LOST_SHARE * self._terms.concurrency, 1):
                self._wind_down()
            await asyncio.sleep(BEAT_SECONDS)

    def _show(self) -> None:
        cell = self._context.cell
        if not self._lanes:
            cell[POSITION] = BETWEEN_CALLS
            return
        (first, _), (last, _) = next(iter(self._lanes.values())), next(reversed(self._lanes.values()))
        cell[EXTENT], cell[COUNT] = last.position + last.extent - first.position, last.size
        cell[POSITION] = first.position

    def _fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self._hear(Halted(WIND_DOWN_SECONDS))

    async def _settle(self, unit: Unit, block: object, is_cold: bool) -> None:
        lane, settling, outcome, seconds = asyncio.current_task(), unit.settle(), None, 0.0
        assert lane is not None
        began_at = time.monotonic()
        try:
            while True:
                try:
                    attempt = settling.send(outcome)  # type: ignore[arg-type]
                except StopIteration as end:
                    self._give(Answer(unit.call.position, block, began_at, seconds, is_cold, end.value))
                    return
                if attempt.call != unit.call and lane in self._lanes:
                    self._lanes[lane] = attempt.call, began_at
                    self._show()
                outcome, seconds = await self._retried(attempt, seconds)
        except (Stopped, asyncio.CancelledError):
            pass
        except BaseException as error:
            self._fail(error)
        finally:
            self._lanes.pop(lane, None)
            self._show()
            self._changed.set()

    def _give(self, answer: Answer) -> None:
        self._bytes_given += answer.settled.size
        self._share.count(answer.settled.size)
        self._answers.append(answer)
        if failed := len(answer.settled.failed):
            self._failures += failed
            allowed = 0 if self._plan.on_error == "raise" else self._terms.max_errors
            if allowed is not None and self._failures > allowed:
                self._halt()

    async def _retried(self, attempt: Attempt, seconds: float) -> tuple[Outcome, float]:
        """Also adds the time that the calls took."""
        tries = Tries(self._plan, self._gate, Outcome(None))
        while True:
            if self._plan.rate_limit or self._at_gate or self._gate.is_closed or self._gate.seconds_held:
                self._at_gate.append(turn := self._loop.create_future())
                self._admit()
                await turn
            began_at = time.monotonic()
            tries.outcome = await self._timed(attempt)
            seconds += time.monotonic() - began_at
            if (error := tries.outcome.error) is not None and not is_rows_fault(error):
                self._fail(error)
                raise Stopped
            if (pause := tries.pause()) is None:
                return tries.outcome, seconds
            until = time.monotonic() + pause
            while not self._gate.is_closed and (left := until - time.monotonic()) > 0:
                await asyncio.sleep(min(left, BEAT_SECONDS))

    def _admit(self) -> None:
        """Let through the calls whose time has come."""
        if self._gate_timer:
            self._gate_timer.cancel()
        gate, waiting, delay = self._gate, self._at_gate, 0.0
        while waiting and (gate.is_closed or not (delay := gate.delay(len(waiting)))):
            if (turn := waiting.popleft()).done():
                continue
            if gate.is_closed:
                turn.set_exception(Stopped())
            else:
                turn.set_result(None)
        if waiting and delay != math.inf:
            self._gate_timer = self._loop.call_later(delay, self._admit)

    async def _timed(self, attempt: Attempt) -> Outcome:
        cell, timeout = self._context.cell, self._plan.timeout
        cell[IN_FLIGHT] += 1
        cell[ATTEMPT] += 1
        try:
            if self._plan.threads:
                call = self._threads.run(functools.partial(_called, attempt))
                return await (self._within(timeout, call) if timeout else call)
            if timeout:
                return await self._within(timeout, asyncio.create_task(_awaited(attempt)))
            return await _awaited(attempt)
        except asyncio.CancelledError as error:
            if self._is_cancelled:
                raise
            return Outcome(None, error)  # The function's own.
        finally:
            cell[IN_FLIGHT] -= 1

    async def _within(self, timeout: float, call: asyncio.Future[Outcome]) -> Outcome:
        """A thread cannot be stopped, and a coroutine may refuse to be. Either keeps a lane until it ends."""
        try:
            await asyncio.wait([call], timeout=timeout)
        finally:
            if not (has_ended := call.done()):
                self._lost.add(call)
                call.add_done_callback(self._found)
                if isinstance(call, asyncio.Task):
                    call.cancel()
        if has_ended:
            return call.result()
        return Outcome(None, CallTimedOut(f"the call ran past timeout={timeout:g} s"))

    def _found(self, call: asyncio.Future[Outcome]) -> None:
        self._lost.remove(call)
        self._changed.set()


def _called(attempt: Attempt) -> Outcome:
    try:
        return Outcome(attempt.finish(*attempt.start()))
    except BaseException as error:
        return Outcome(None, error)


async def _awaited(attempt: Attempt) -> Outcome:
    try:
        argument, pending = attempt.start()
        if inspect.isasyncgen(pending):
            returned = [dict(row) if isinstance(row, Mapping) else row async for row in pending]
        else:
            returned = await pending
        return Outcome(attempt.finish(argument, returned))
    except (asyncio.CancelledError, GeneratorExit):
        raise
    except BaseException as error:  # Let through, SystemExit would stop the loop for good.
        return Outcome(None, error)
