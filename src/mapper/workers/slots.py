"""The ranks `0..workers-1` of a pool, which cap the worker processes of all its jobs together."""

from __future__ import annotations

import threading


class Slots:
    """Jobs that find no free rank queue up, so that a busy job cannot take every rank back at once."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._free = set(range(count))
        self._queue: list[object] = []
        self._lock = threading.Lock()

    def take(self, job: object) -> int | None:
        with self._lock:
            if job not in self._queue:
                self._queue.append(job)
            if self._queue.index(job) >= len(self._free):
                return None
            self._queue.remove(job)
            rank = min(self._free)
            self._free.remove(rank)
            return rank

    def give_back(self, rank: int) -> None:
        with self._lock:
            self._free.add(rank)

    def leave_queue(self, job: object) -> None:
        with self._lock:
            if job in self._queue:
                self._queue.remove(job)

    def has_spare(self) -> bool:
        with self._lock:
            return len(self._free) > len(self._queue)

    def others_are_waiting(self, job: object) -> bool:
        with self._lock:
            return any(other is not job for other in self._queue)
