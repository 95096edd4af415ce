"""Where readings are shown. This module has those that need no library; `terminal` has the bar."""

import contextlib
import html
import sys
from contextlib import AbstractContextManager
from typing import Any

from .reading import Reading

MIN_LINE_SECONDS = 2.0
MAX_LINE_SECONDS = 30.0
LINE_SHARE_OF_ELAPSED = 0.05
NOTEBOOK_SECONDS = 0.25


class Display:
    """Shows nothing."""

    def pause_seconds(self, elapsed_seconds: float) -> float:
        """How long to wait between two readings."""
        return float("inf")

    def show(self, reading: Reading) -> None:
        pass

    def close(self, last: Reading) -> None:
        self.show(last)

    def clear(self) -> None:
        """End without a last reading."""

    def say(self, text: str) -> None:
        pass

    def make_way(self) -> AbstractContextManager[object]:
        """While this is held, other text may be written to the screen."""
        return contextlib.nullcontext()


class LineDisplay(Display):
    def pause_seconds(self, elapsed_seconds: float) -> float:
        return min(max(LINE_SHARE_OF_ELAPSED * elapsed_seconds, MIN_LINE_SECONDS), MAX_LINE_SECONDS)

    def show(self, reading: Reading) -> None:
        self.say(reading.line())

    def say(self, text: str) -> None:
        # A log that has gone away must not end the job.
        with self.make_way(), contextlib.suppress(OSError, ValueError):
            sys.stderr.write(text + "\n")
            sys.stderr.flush()


class NotebookDisplay(LineDisplay):
    """One output that is updated in place. It needs no widget extension."""

    def __init__(self) -> None:
        self._handle: Any = None

    def pause_seconds(self, elapsed_seconds: float) -> float:
        return NOTEBOOK_SECONDS

    def show(self, reading: Reading) -> None:
        from IPython.display import display

        markup = (
            f'<div class="tex2jax_ignore mathjax_ignore">{html.escape(reading.label)} '
            f'<progress value="{reading.percent}" max="100"></progress> {reading.percent}% {reading.figures()}</div>'
        )
        bundle = {"text/html": markup, "text/plain": reading.line()}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)
