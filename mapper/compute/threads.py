"""Threads for an event loop. Unlike those of `concurrent.futures`, one that hangs does not block the exit."""

import asyncio
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from mapper_workers.shipping.switches import thread_settings

T = TypeVar("T")
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None]


class Threads:
    """Made on the thread whose settings they are to have, and used on the loop."""

    def __init__(self) -> None:
        self._apply_settings = thread_settings()
        self._all: list[_Inbox] = []
        self._idle: list[_Inbox] = []

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        if not self._idle:
            inbox: _Inbox = queue.SimpleQueue()
            threading.Thread(target=self._serve, args=(inbox,), name="mapper-call", daemon=True).start()
            self._all.append(inbox)
            self._idle.append(inbox)
        future = asyncio.get_running_loop().create_future()
        self._idle.pop().put((work, future))
        return future

    def _serve(self, inbox: _Inbox) -> None:
        self._apply_settings()
        while order := inbox.get():
            work, future = order
            try:
                ending = future.set_result, work()
            except Exception as error:
                ending = future.set_exception, error
            future.get_loop().call_soon_threadsafe(self._end, inbox, future, *ending)
            del order, work, future, ending

    def _end(
        self, inbox: _Inbox, future: asyncio.Future[Any], settle: Callable[[Any], None], value: Any
    ) -> None:
        self._idle.append(inbox)
        if not future.cancelled():
            settle(value)

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)
