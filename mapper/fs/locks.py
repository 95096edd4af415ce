"""A lock file on a disk. It is there only while it is held."""

import contextlib
import errno
import fcntl
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

from .vanishing import despite_removal

POLL_SECONDS = 0.1
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


@contextlib.contextmanager
def holding(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    lock = _acquire(path, while_waiting)
    try:
        yield
    finally:
        # Removed while still held, so that a waiter cannot lock a file which is about to vanish.
        if not isinstance(lock, filelock.SoftFileLock):  # That kind removes its own.
            with contextlib.suppress(OSError):
                path.unlink()
        lock.release()


def is_held(path: Path) -> bool:
    """Only looks, so it works in a read-only folder."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno in _NO_LOCKS:
            owner = filelock.SoftFileLock(path).pid
            return owner is not None and psutil.pid_exists(owner)
    return False


def _kind_for(folder: Path) -> type[filelock.BaseFileLock]:
    """Tried on a file of its own: where there is no flock, a try at the lock file would empty its owner's name."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return filelock.SoftFileLock
    return filelock.FileLock


def _acquire(path: Path, while_waiting: Callable[[], None]) -> filelock.BaseFileLock:
    def take() -> filelock.BaseFileLock:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = _kind_for(path.parent)(str(path), thread_local=False)
        lock.acquire(timeout=POLL_SECONDS)
        return lock

    while True:
        try:
            return despite_removal(take)
        except filelock.Timeout:
            while_waiting()
