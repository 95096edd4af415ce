"""Write files so that a crash leaves the old contents or the new, and never a mixture."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import OutputError
from .layout import UNCOMMITTED_SUFFIX

PRIVATE, SHARED = 0o600, 0o666
"""Modes before the umask."""

_REMEDIES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space, or raise the quota",
    errno.EFBIG: "Raise the limit on file size, or lower shard_size",
    errno.EROFS: "Make it writable, or choose another output= or cache_dir",
    errno.EACCES: "Make it writable, or choose another output= or cache_dir",
}


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(fd)


@contextlib.contextmanager
def replacing(
    path: Path, *, durable: bool, mode: int = SHARED, scratch: Path | None = None, name: str = ""
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends well. It is written as `name` in `scratch`."""
    temporary = (scratch or path.parent) / ((name or path.name) + UNCOMMITTED_SUFFIX)
    temporary.unlink(missing_ok=True)
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            yield file
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise
    if durable:
        sync(path.parent)


def output_error(error: OSError, folder: Path) -> OutputError:
    remedy = _REMEDIES.get(error.errno or 0, "Remove the cause")
    failure = OutputError(
        f"cannot write to {folder}: {type(error).__name__}: {error}. {remedy}, then run the same call again. "
        "Finished shards are kept."
    )
    failure.__cause__ = error
    return failure


@contextlib.contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise output_error(error, folder) from error
