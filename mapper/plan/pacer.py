"""The one timeline of a job's calls. It reads no clock."""

from ..compute.gate import HORIZON_SECONDS, Ask, Turns
from ..validation import calls_and_seconds

SLACK_SHARE = 0.015
"""Of the rate's period: how late a call may start. Calls are spread by as much, so no period has too many."""


class Pacer:
    def __init__(self, rate_limit: str | None) -> None:
        calls, seconds = calls_and_seconds(rate_limit) if rate_limit else (1.0, 0.0)
        self.interval = seconds * (1 + SLACK_SHARE) / calls
        self._slack_seconds = max(SLACK_SHARE, min(SLACK_SHARE * seconds, self.interval / 2))
        self._next = self._held_until = self._waits_until = self._waited = 0.0

    def deal(self, ask: Ask, now: float) -> Turns:
        first = max(self._next, self._held_until, now + ask.lead_seconds)
        number = max(min(ask.calls, int(HORIZON_SECONDS / self.interval)), 1)
        self._next = first + number * self.interval
        self._wait(now, self._next - self.interval)
        return Turns(now, first, self.interval, number, self._slack_seconds)

    def hold(self, seconds: float, now: float) -> bool:
        """Returns whether that makes the hold longer."""
        if is_longer := now + seconds > self._held_until:
            self._held_until = now + seconds
            self._wait(now, self._held_until)
        return is_longer

    def seconds_held(self, now: float) -> float:
        """From now on."""
        return max(self._held_until - now, 0.0)

    def seconds_waited(self, now: float) -> float:
        """So far, in which some call was kept from starting."""
        return self._waited - max(self._waits_until - now, 0.0)

    def _wait(self, now: float, until: float) -> None:
        self._waited += max(until - max(now, self._waits_until), 0.0)
        self._waits_until = max(self._waits_until, until)
