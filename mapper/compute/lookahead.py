"""Run an `async def` on many rows at once, while the runners go on taking results one by one, in order."""

import asyncio
import functools
import inspect
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, TypeVar

from .retrying import Outcome, retried_async
from .segment import CallTimedOut, NotTheRowsFault, OpenSegment

T = TypeVar("T")

WINDOW_CALLS_A_SLOT = 8
"""How far finished calls may run ahead of a slow one, which bounds the results held."""


class Unit(NamedTuple):
    """A row or a batch."""

    first_row: int
    start: Callable[[], tuple[Any, Any]]
    """Makes a fresh argument and calls the function: gives the argument and what is to be awaited."""


def _unwrapped(outcome: Outcome) -> tuple[Any, Any]:
    if outcome.error is not None:
        raise outcome.error
    argument, returned = outcome.value
    return argument, returned


def tee(items: Iterator[T]) -> tuple[Iterator[T], Iterator[T]]:
    """Lets go of an item once both have had it. That of `itertools` does so only for dozens at a time."""
    queues: tuple[deque[T], deque[T]] = deque(), deque()

    def branch(own: deque[T], other: deque[T]) -> Iterator[T]:
        while True:
            while own:
                yield own.popleft()
            try:
                other.append(item := next(items))
            except StopIteration:
                return
            yield item

    return branch(*queues), branch(*reversed(queues))


@functools.cache
def _event_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One a process, so that a client which the function keeps stays usable. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="mapper-async", daemon=True).start()
    return loop


class Lookahead:
    def __init__(self, units: Iterator[Unit], segment: OpenSegment) -> None:
        self._units: Iterator[Unit] = units
        self._plan, self._slots = segment.plan, segment.terms.concurrency
        segment.drain = self._drain
        if torch := sys.modules.get("torch"):  # Its grad mode is a setting of each thread.
            _event_loop(os.getpid()).call_soon_threadsafe(torch.set_grad_enabled, torch.is_grad_enabled())
        self._window: deque[tuple[int, futures.Future[Outcome]]] = deque()
        self._in_flight: set[futures.Future[Outcome]] = set()

    def take(self, first_row: int) -> tuple[Any, Any]:
        """The argument and the result of the next unit, which starts at this row."""
        while True:
            self._in_flight = {one for one in self._in_flight if not one.done()}
            self._fill()
            row, future = self._window[0]
            assert row == first_row, "units are taken in the order that they were given"
            if future.done():
                return _unwrapped(self._window.popleft()[1].result())
            futures.wait(self._in_flight, return_when=futures.FIRST_COMPLETED)

    def run_now(self, unit: Unit) -> tuple[Any, Any]:
        """Out of turn, as when a failed batch is halved."""
        while len(self._in_flight) >= self._slots:
            self._in_flight = futures.wait(self._in_flight, return_when=futures.FIRST_COMPLETED).not_done
        return _unwrapped(self._launch(unit).result())

    def _drain(self) -> bool:
        """Start no more calls. Returns whether some are still to be taken: they may have cost money."""
        self._units = iter(())
        return bool(self._window)

    def close(self) -> None:
        for _, future in self._window:
            future.cancel()

    def _fill(self) -> None:
        slots = self._slots
        while len(self._in_flight) < slots and len(self._window) < WINDOW_CALLS_A_SLOT * slots:
            try:
                unit = next(self._units)
            except StopIteration:
                return
            except Exception as error:  # The input could not be read.
                raise NotTheRowsFault(error) from None
            future = self._launch(unit)
            self._in_flight.add(future)
            self._window.append((unit.first_row, future))

    def _launch(self, unit: Unit) -> futures.Future[Outcome]:
        tries = retried_async(self._plan, functools.partial(_timed_attempt, unit, self._plan.timeout))
        return asyncio.run_coroutine_threadsafe(tries, _event_loop(os.getpid()))


async def _timed_attempt(unit: Unit, timeout: float | None) -> Outcome:
    try:
        return await asyncio.wait_for(_attempt(unit), timeout)
    except asyncio.TimeoutError:
        return Outcome(None, CallTimedOut(f"the call ran past timeout={timeout:g} s"))


async def _attempt(unit: Unit) -> Outcome:
    try:
        argument, pending = unit.start()
        returned = [row async for row in pending] if inspect.isasyncgen(pending) else await pending
        return Outcome((argument, returned))
    except (Exception, SystemExit) as error:  # Let through, SystemExit would stop the loop for good.
        return Outcome(None, error)
