"""A lock file on a disk. It is there only while it is held."""

import contextlib
import errno
import fcntl
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import psutil

POLL_SECONDS = 0.1
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


@contextlib.contextmanager
def holding(path: Path, while_waiting: Callable[[], None]) -> Iterator[None]:
    lock = _acquire(path, while_waiting)
    try:
        yield
    finally:
        # Removed while still held, so that a waiter cannot lock a file which is about to vanish.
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


def _acquire(path: Path, while_waiting: Callable[[], None]) -> filelock.BaseFileLock:
    kind: type[filelock.BaseFileLock] = filelock.FileLock
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = kind(str(path), thread_local=False)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*flock")  # It falls back on a lock file, as it should.
                lock.acquire(timeout=POLL_SECONDS)
        except filelock.Timeout:
            while_waiting()
        except FileNotFoundError:
            if any(folder.is_symlink() and not folder.exists() for folder in path.parents):
                raise
            while_waiting()  # The last holder removed the folder as it left.
        except OSError as error:
            if error.errno not in _NO_LOCKS or kind is filelock.SoftFileLock:
                raise
            with contextlib.suppress(OSError):
                if not path.stat().st_size:  # Left by the failed try: a real holder signs it.
                    path.unlink()
            kind = filelock.SoftFileLock
        else:
            return lock
