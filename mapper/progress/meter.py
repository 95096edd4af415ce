"""Turn a job's counts into readings, at the pace that the display wants."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..messages import printable
from .displays import Display, LineDisplay, NotebookDisplay
from .reading import Reading, Traffic

RATE_WINDOW_SECONDS = 60.0


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and getattr(ipython.get_ipython(), "kernel", None) is not None


def _choose_display(is_wanted: bool) -> Display:
    if not is_wanted or sys.stderr is None:
        return Display()
    if is_in_notebook():
        return NotebookDisplay()
    if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown"):
        from .terminal import TerminalDisplay

        return TerminalDisplay()
    return LineDisplay()


class Meter:
    def __init__(self, label: str, is_wanted: bool) -> None:
        self.display = _choose_display(is_wanted)
        self._label = printable(label)
        self.is_started = False

    def say(self, text: str) -> None:
        self.display.say(f"{self._label}: {printable(text)}")

    def start(self, rows: int, total: int, size: int) -> None:
        self._started_at = self._shown_at = time.monotonic()
        self._rows_at_start, self.is_started = rows, True
        self._recent = deque([(self._started_at, rows)])
        self._reading = Reading(self._label, rows, total, size, rate=0, seconds=0, memory_bytes=0)
        self.display.show(self._reading)

    def expect_reuse(self, rows: int) -> None:
        self._reading = self._reading._replace(reused=rows)

    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._shown_at >= self.display.pause_seconds(now - self._started_at)

    def update(
        self,
        rows: int,
        size: int,
        memory_bytes: int,
        stage: str = "",
        total: int | None = None,
        traffic: Traffic | None = None,
    ) -> None:
        now = self._shown_at = time.monotonic()
        if rows != self._recent[-1][1]:
            self._recent.append((now, rows))
        while len(self._recent) > 2 and now - self._recent[1][0] > RATE_WINDOW_SECONDS:
            self._recent.popleft()
        if total is not None:
            self._reading = self._read(total=total)
        if traffic is not None:
            # A later stage has no waits of its own.
            waited = max(traffic.seconds_waited, self._reading.traffic.seconds_waited)
            self._reading = self._read(traffic=traffic._replace(seconds_waited=waited))
        then, rows_then = self._recent[0]
        rate = max(rows - rows_then, 0) / max(now - then, 1e-9)
        self.display.show(self._read(rows=rows, size=size, rate=rate, memory_bytes=memory_bytes, stage=stage))

    @contextlib.contextmanager
    def closing(
        self, counts: Callable[[], tuple[int, int]], reused: Callable[[], int] | None = None
    ) -> Iterator[None]:
        """Ends with the last rows and size, and with whether the block ended well."""
        is_whole = False
        try:
            yield
            is_whole = True
        finally:
            if self.is_started:
                rows, size = counts()
                rate = max(rows - self._rows_at_start, 0) / max(time.monotonic() - self._started_at, 1e-9)
                if reused and is_whole:
                    self.expect_reuse(reused())
                traffic = self._reading.traffic._replace(in_flight=None)
                last = self._read(
                    rows=rows, size=size, rate=rate, stage="stopped", is_whole=is_whole, traffic=traffic
                )
                self.display.close(last._replace(total=rows) if is_whole else last)

    def _read(self, **changes: Any) -> Reading:
        return self._reading._replace(seconds=time.monotonic() - self._started_at, **changes)
