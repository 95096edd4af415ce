"""Progress bars in a terminal. All jobs of the process share one live area, one line each."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from .displays import LineDisplay
from .reading import Reading

REFRESH_SECONDS = 0.1
MAX_LABEL_CELLS = 24
MAX_BAR_CELLS = 30
MIN_BAR_CELLS = 5


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        """Never hidden: a killed job could not bring it back."""
        return True


def _bar(reading: Reading, width: int) -> Table:
    label = Text(reading.label, style="bold")
    label.truncate(MAX_LABEL_CELLS, overflow="ellipsis")
    figures = Text.assemble((f"{reading.percent:3}% ", "magenta"), reading.figures())
    bar_cells = min(max(width - label.cell_len - figures.cell_len - 2, MIN_BAR_CELLS), MAX_BAR_CELLS)
    figures.truncate(max(width - label.cell_len - bar_cells - 2, 1), overflow="ellipsis")
    line = Table.grid(padding=(0, 1))
    line.add_row(label, ProgressBar(100, reading.percent, width=bar_cells), figures)
    return line


class _Screen:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.readings: dict[object, Reading] = {}
        self._live: Live | None = None

    def draw(self) -> None:
        if not self.readings:
            return
        with contextlib.suppress(OSError):
            if self._live is None:
                # Not rich's redirection, which would send the program's stdout to stderr.
                console = _Console(stderr=True, force_jupyter=False)
                self._live = Live(
                    console=console,
                    auto_refresh=False,
                    transient=True,
                    redirect_stdout=False,
                    redirect_stderr=False,
                )
                self._live.start()
            width = self._live.console.width
            self._live.update(
                Group(*(_bar(reading, width) for reading in self.readings.values())), refresh=True
            )

    def clear(self) -> None:
        live, self._live = self._live, None
        if live is not None:
            with contextlib.suppress(OSError):
                live.stop()


_screen = _Screen()


class TerminalDisplay(LineDisplay):
    def pause_seconds(self, elapsed_seconds: float) -> float:
        return REFRESH_SECONDS

    def show(self, reading: Reading) -> None:
        with _screen.lock:
            _screen.readings[self] = reading
            _screen.draw()

    def close(self, last: Reading) -> None:
        with self.make_way(), contextlib.suppress(OSError):
            _screen.readings.pop(self, None)
            console = _Console(stderr=True, force_jupyter=False)
            console.print(_bar(last, console.width))
            _screen.draw()

    def clear(self) -> None:
        with self.make_way():
            _screen.readings.pop(self, None)

    @contextlib.contextmanager
    def make_way(self) -> Iterator[None]:
        # The next reading draws the bars again; doing so here would slow a function that prints a lot.
        with _screen.lock:
            _screen.clear()
            yield
