"""The executor that runs tasks in the caller's own thread, where a debugger can follow them."""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from .exceptions import keep_error, summarise
from .limits import process_bytes
from .protocol import (
    CELL_BYTES,
    STOP_WANTED,
    Context,
    Event,
    Finished,
    Raised,
    Said,
    StartFailed,
    Task,
    TaskStatus,
    call_in,
    clear_cell,
    status_in,
)


class InlineExecutor:
    def __init__(
        self,
        load_payload: Callable[[], object],
        attend: Callable[[list[Event]], None],
        warn: Callable[[str], None],
    ) -> None:
        """While a task runs, `attend` stands in for the caller's loop: between calls, in waits, and for notes."""
        self._load_payload = functools.cache(load_payload)
        self._attend = attend
        self._attending = threading.Lock()
        """A task may speak from any thread."""
        self._warn = warn
        self._cell = memoryview(bytearray(CELL_BYTES)).cast("q")
        self._current: tuple[int, Task] | None = None
        # A `SimpleQueue` may wait for ever once a short timeout has passed.
        self._notes: queue.Queue[Any] = queue.Queue()
        self.is_loading = False

    @property
    def is_in_call(self) -> bool:
        return self._current is not None and call_in(self._cell) is not None

    def reserve(self, *, fresh: bool) -> bool:
        return self._current is None

    def submit(self, task_id: int, task: Task) -> None:
        clear_cell(self._cell)
        self._current, self._notes = (task_id, task), queue.Queue()

    def wait(self, seconds: float) -> list[Event]:
        if self._current is None:
            return []
        task_id, task = self._current
        try:
            self.is_loading = True
            payload = self._load_payload()
        except Exception as error:
            self._current = None
            return [StartFailed(task_id, f"raised {summarise(error)}", keep_error(error))]
        finally:
            self.is_loading = False

        def say(note: Any) -> None:
            with self._attending:
                self._attend([Said(task_id, note)])

        context = Context(payload, 0, self._cell, self._should_stop, keep_error, self._warn, say, self._hear)
        try:
            return [Finished(task_id, task.run(context))]
        except Exception as error:
            return [Raised(task_id, keep_error(error))]
        finally:
            self._current = None

    def _should_stop(self) -> bool:
        with self._attending:
            self._attend([])
        return bool(self._cell[STOP_WANTED])

    def _hear(self, seconds: float) -> list[Any]:
        if seconds:
            self._should_stop()
        notes: list[Any] = []
        with contextlib.suppress(queue.Empty):
            while True:
                notes.append(self._notes.get(timeout=0 if notes else seconds))
        return notes

    def interrupt(self, task_id: int) -> None:
        self._cell[STOP_WANTED] = 1

    def tell(self, task_id: int, note: Any) -> None:
        self._notes.put(note)

    def statuses(self) -> dict[int, TaskStatus]:
        return {self._current[0]: status_in(self._cell, 0.0)} if self._current else {}

    def has_spare_worker(self) -> bool:
        return False

    def memory_bytes(self) -> int:
        return process_bytes(os.getpid())

    def close(self) -> None:
        self._current = None
