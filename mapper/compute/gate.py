"""When a task's next call may start: not while the job is held back, and under `rate_limit` only at its turn.

The coordinator has the job's one timeline (`plan.pacer`), and deals its turns to the tasks that ask.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

HORIZON_SECONDS = 0.1
"""How much of the timeline one task takes at once. Its turns are lost if it dies."""
MAX_MISSES = 10
WIND_DOWN_SECONDS = 2.0


class Ask(NamedTuple):
    calls: int
    lead_seconds: float
    """A turn that is sooner would be over before the answer came."""


class Turns(NamedTuple):
    """`dealt_at` and `first` are by the coordinator's clock."""

    dealt_at: float
    first: float
    interval: float
    number: int
    slack_seconds: float
    """A turn that is later than this is void, or a stall would end in a burst."""


class Hold(NamedTuple):
    """From a task to the coordinator, and from there to all."""

    seconds: float


class Halted(NamedTuple):
    """No call is to start, and those in flight have this long."""

    seconds: float


class Stopped(BaseException):
    """The job was halted before this call could start. Its row has not failed."""


class Gate:
    """For one thread. It never waits, so that a plain loop and an event loop can both use it."""

    def __init__(self, is_paced: bool, held_seconds: float, say: Callable[[object], None]) -> None:
        self.is_closed = False
        self._is_paced, self._say = is_paced, say
        self._turns: deque[float] = deque()
        self._asked_at: float | None = None
        self._held_until = time.monotonic() + held_seconds
        self._clock_offset = self._slack_seconds = self._lead_seconds = 0.0
        self._misses = 0

    def hold_job(self, seconds: float) -> None:
        self.hear(Hold(seconds))
        self._say(Hold(seconds))

    def hear(self, note: object) -> None:
        now = time.monotonic()
        match note:
            case Halted():
                self.is_closed = True
            case Hold(seconds):
                self._held_until = max(self._held_until, now + seconds)
            case Turns():
                self._take(note, now)
        while self._turns and self._turns[0] < self._held_until:
            self._turns.popleft()

    def _take(self, turns: Turns, now: float) -> None:
        asked_at, self._asked_at = self._asked_at, None
        assert asked_at is not None, "turns come only as an answer"
        # They were dealt between question and answer. On the coordinator's machine the offset so stays 0.
        self._clock_offset = min(max(self._clock_offset, asked_at - turns.dealt_at), now - turns.dealt_at)
        self._slack_seconds = turns.slack_seconds
        self._lead_seconds = max(now - asked_at - turns.slack_seconds, 0.0)
        first = turns.first + self._clock_offset
        self._turns.extend(first + turns.interval * number for number in range(turns.number))

    @property
    def seconds_held(self) -> float:
        return max(self._held_until - time.monotonic(), 0.0)

    def delay(self, waiting: int) -> float:
        """How long the first of so many calls must still wait, unless a note comes. 0 lets it through."""
        if (held := self.seconds_held) or not self._is_paced:
            return held
        now, turns = time.monotonic(), self._turns
        # On a machine so busy that it misses every turn, the slack grows until it does not.
        while turns and turns[0] < now - self._slack_seconds * 2**self._misses:
            turns.popleft()
            self._misses = min(self._misses + (not turns), MAX_MISSES)
        if is_due := bool(turns and turns[0] <= now):
            is_on_time = turns.popleft() >= now - self._slack_seconds
            self._misses, waiting = 0 if is_on_time else self._misses, waiting - 1
        is_short = len(turns) < 0.75 * waiting and not (turns and turns[-1] > now + HORIZON_SECONDS)
        if is_short and self._asked_at is None:
            self._asked_at = now
            self._say(Ask(waiting - len(turns), self._lead_seconds))
        return 0.0 if is_due else turns[0] - now if turns else math.inf
