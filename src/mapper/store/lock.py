"""One writer an output. In S3 there is no lock, and that is the caller's duty."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

from .layout import Layout

POLL_SECONDS = 0.1
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


@contextlib.contextmanager
def exclusive(layout: Layout, while_waiting: Callable[[], None]) -> Iterator[None]:
    """Hold the folder's lock. `while_waiting` is called between tries, and may raise to give up."""
    lock = None if layout.is_remote else _acquire(layout, while_waiting)
    try:
        yield
    finally:
        # Removed while still held, so that a waiter cannot lock a file which is about to vanish.
        if lock is not None:
            with contextlib.suppress(OSError):
                layout.lock.unlink()
            lock.release()
        with contextlib.suppress(OSError):
            layout.work.rmdir()


class InUse(Exception):
    pass


def give_up() -> None:
    """For `exclusive`, where waiting is not worth it."""
    raise InUse


def clear_stale(layout: Layout) -> None:
    """Remove the lock of a writer that died just after finishing."""
    if not layout.is_remote and layout.work.exists() and not layout.job.exists():
        with contextlib.suppress(InUse, OSError), exclusive(layout, give_up):
            pass


def is_held(layout: Layout) -> bool:
    """Only looks, so it works in a read-only folder."""
    if not isinstance(layout.lock, Path):
        return False
    try:
        with layout.lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            owner = filelock.SoftFileLock(layout.lock).pid
            return owner is not None and psutil.pid_exists(owner)
    return False


def _acquire(layout: Layout, while_waiting: Callable[[], None]) -> filelock.BaseFileLock:
    kind: type[filelock.BaseFileLock] = filelock.FileLock
    while True:
        try:
            layout.work.mkdir(parents=True, exist_ok=True)
            lock = kind(str(layout.lock), thread_local=False)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*flock")  # It falls back on a lock file, as it should.
                lock.acquire(timeout=POLL_SECONDS)
        except filelock.Timeout:
            while_waiting()
        except FileNotFoundError:
            if os.path.islink(str(layout.root)) and not layout.root.exists():
                raise
            while_waiting()  # The last holder removed the folder as it left.
        except OSError as error:
            if error.errno not in _NO_LOCKS or kind is filelock.SoftFileLock:
                raise
            with contextlib.suppress(OSError):
                if not layout.lock.stat().st_size:  # Left by the failed try: a real holder signs it.
                    layout.lock.unlink()
            kind = filelock.SoftFileLock
        else:
            return lock
