"""One writer an output. Where the file system has no locks, that is the caller's duty."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from .layout import Layout


@contextlib.contextmanager
def exclusive(layout: Layout, while_waiting: Callable[[], None]) -> Iterator[None]:
    try:
        with layout.fs.lock(layout.lock, while_waiting):
            yield
    finally:
        with contextlib.suppress(OSError):
            layout.work.rmdir()


class InUse(Exception):
    pass


def give_up() -> None:
    """For `exclusive`, where waiting is not worth it."""
    raise InUse


def clear_stale(layout: Layout) -> None:
    """Remove the lock of a writer that died just after finishing."""
    if layout.fs.can_lock and layout.work.exists() and not layout.job.exists():
        with contextlib.suppress(InUse, OSError), exclusive(layout, give_up):
            pass
