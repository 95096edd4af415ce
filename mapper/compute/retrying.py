"""The one retry policy: what is tried again, how often, and after what pause."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal, NamedTuple

from mapper_workers.protocol import ATTEMPT

from ..values.tables import UnstorableRow
from .plan import Plan

Mishap = Literal["exception", "timeout", "crash", "memory", "storage"]
"""Here "memory" is a worker killed for its size. A `MemoryError` is an exception like any other."""

TRIES_AFTER_ACCIDENT = 3
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 15.0
_jitter = random.SystemRandom()


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None = None


def allowed_tries(plan: Plan, mishap: Mishap) -> int:
    """`retries` is for what the function does. A dead worker or a failing disk may be no fault of the row."""
    return 1 + plan.retries if mishap in ("exception", "timeout") else TRIES_AFTER_ACCIDENT


def kill_after_seconds(plan: Plan) -> float | None:
    """An async call is cancelled and tried again within its worker, unless it blocks the event loop."""
    if plan.is_async and plan.timeout:
        return (plan.timeout + MAX_PAUSE_SECONDS) * allowed_tries(plan, "timeout")
    return plan.timeout


def _pause_after(plan: Plan, outcome: Outcome, tries: int) -> float | None:
    """None if this outcome stands. A value that cannot be stored would only come again."""
    if isinstance(outcome.error, UnstorableRow | None) or tries >= allowed_tries(plan, "exception"):
        return None
    return min(FIRST_PAUSE_SECONDS * 2.0 ** min(tries - 1, 10) * _jitter.uniform(1, 1.5), MAX_PAUSE_SECONDS)


def retried(plan: Plan, outcome: Outcome, attempt: Callable[[], Outcome], cell: memoryview) -> Outcome:
    """Goes on from the outcome of a first try. An async call has had all of its tries by then."""
    tries = 1
    while not plan.is_async and (pause := _pause_after(plan, outcome, tries)) is not None:
        cell[ATTEMPT] += 1  # The watchdog then times the call afresh.
        time.sleep(pause)
        outcome, tries = attempt(), tries + 1
    return outcome


async def retried_async(plan: Plan, attempt: Callable[[], Awaitable[Outcome]]) -> Outcome:
    import asyncio

    outcome, tries = await attempt(), 1
    while (pause := _pause_after(plan, outcome, tries)) is not None:
        await asyncio.sleep(pause)
        outcome, tries = await attempt(), tries + 1
    return outcome
