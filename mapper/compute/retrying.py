"""The one retry policy: what is tried again, how often, and after what pause."""

import random
import time
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple, TypeVar

from mapper_workers.exceptions import summarise
from mapper_workers.protocol import Call

from ..messages import duration_text
from ..values.tables import UnstorableRow
from .gate import Gate
from .plan import Plan
from .retry_after import wait_asked_by

Mishap = Literal["exception", "timeout", "crash", "memory", "storage"]
"""Here "memory" is a worker killed for its size. A `MemoryError` is an exception like any other."""

TRIES_AFTER_ACCIDENT = 3
FIRST_PAUSE_SECONDS = 0.1
MAX_PAUSE_SECONDS = 15.0
MAX_WAIT_SECONDS = 600.0
BLOCKED_LOOP_SECONDS = 2.0
_jitter = random.SystemRandom()

T = TypeVar("T")


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None = None


class Attempt(NamedTuple):
    """A call, as whoever runs it needs to know it. It may be made several times."""

    call: Call
    start: Callable[[], tuple[Any, Any]]
    """Makes a fresh argument and calls the function: gives the argument and what was returned."""
    finish: Callable[[Any, Any], Any]
    """From those two, the outcome's value."""


Settling = Generator[Attempt, Outcome, T]
"""Asks for the calls that some rows need, one after the other, and gets the outcome that stands for each."""


class WaitedTooLong(Exception):
    pass


def allowed_tries(plan: Plan, mishap: Mishap) -> int:
    """`retries` is for what the function does. A dead worker or a failing disk may be no fault of the row."""
    return 1 + plan.retries if mishap in ("exception", "timeout") else TRIES_AFTER_ACCIDENT


def kill_after_seconds(plan: Plan) -> float | None:
    """Calls that overlap are timed within their worker, unless one of them blocks it."""
    return plan.timeout and plan.timeout + BLOCKED_LOOP_SECONDS * plan.overlaps


def wait_asked(plan: Plan, error: BaseException) -> float | None:
    return wait_asked_by(error, reads_http=bool(plan.retries or plan.rate_limit))


class Tries:
    """Those of one call."""

    def __init__(self, plan: Plan, gate: Gate, outcome: Outcome) -> None:
        self.outcome = outcome
        """The latest."""
        self._plan, self._gate = plan, gate
        self._failures = 0
        self._waits_since: float | None = None

    def pause(self) -> float | None:
        """Before the next try, or None if the outcome stands. A value that cannot be stored would only come again."""
        if (error := self.outcome.error) is None or isinstance(error, UnstorableRow):
            return None
        if (seconds := wait_asked(self._plan, error)) is not None:
            return self._wait(seconds, error)
        self._failures += 1
        if self._failures >= allowed_tries(self._plan, "exception"):
            return None
        pause = FIRST_PAUSE_SECONDS * 2.0 ** min(self._failures - 1, 10) * _jitter.uniform(1, 1.5)
        return min(pause, MAX_PAUSE_SECONDS)

    def _wait(self, seconds: float, error: BaseException) -> float | None:
        self._waits_since = self._waits_since or time.monotonic()
        if (waited := time.monotonic() - self._waits_since) + seconds > MAX_WAIT_SECONDS:
            refusal = WaitedTooLong(
                f"{summarise(error)}. The row has waited {duration_text(waited)} and is asked to wait "
                f"{duration_text(seconds)}, and none may wait over {duration_text(MAX_WAIT_SECONDS)}. "
                "Run the same call again when the service is ready"
            )
            refusal.__cause__ = error
            self.outcome = Outcome(None, refusal)
            return None
        self._gate.hold_job(seconds)
        return FIRST_PAUSE_SECONDS
