"""The executor that runs tasks in the caller's own thread, where a debugger can follow them."""

import functools
import os
from collections.abc import Callable

from .exceptions import keep_error, summarise
from .limits import process_bytes
from .protocol import (
    CELL_BYTES,
    Context,
    Event,
    Finished,
    Raised,
    StartFailed,
    Task,
    TaskStatus,
    clear_cell,
    status_in,
)


class InlineExecutor:
    def __init__(
        self, load_payload: Callable[[], object], on_pause: Callable[[], bool], warn: Callable[[str], None]
    ) -> None:
        """`on_pause` runs between calls, in place of the caller's loop. It returns True to stop the task."""
        self._load_payload = functools.cache(load_payload)
        self._on_pause = on_pause
        self._warn = warn
        self._cell = memoryview(bytearray(CELL_BYTES)).cast("q")
        self._current: tuple[int, Task] | None = None

    def reserve(self, *, fresh: bool) -> bool:
        return self._current is None

    def submit(self, task_id: int, task: Task) -> None:
        clear_cell(self._cell)
        self._current = (task_id, task)

    def wait(self, seconds: float) -> list[Event]:
        if self._current is None:
            return []
        task_id, task = self._current
        try:
            payload = self._load_payload()
        except Exception as error:
            self._current = None
            return [StartFailed(task_id, f"raised {summarise(error)}", keep_error(error))]
        context = Context(payload, 0, self._cell, self._on_pause, keep_error, self._warn)
        try:
            return [Finished(task_id, task.run(context))]
        except Exception as error:
            return [Raised(task_id, keep_error(error))]
        finally:
            self._current = None

    def interrupt(self, task_id: int) -> None:
        """Nothing runs between two calls of `wait`."""

    def statuses(self) -> dict[int, TaskStatus]:
        return {self._current[0]: status_in(self._cell, 0.0)} if self._current else {}

    def has_spare_worker(self) -> bool:
        return False

    def memory_bytes(self) -> int:
        return process_bytes(os.getpid())

    def close(self) -> None:
        self._current = None
