"""Write files so that a crash leaves the old contents or the new, and never a mixture."""

from __future__ import annotations

import contextlib
import errno
import mmap
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from ..errors import OutputError
from ..storage.paths import AnyPath
from ..storage.s3_client import ADVICE, StorageError
from ..storage.s3_path import S3Path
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
    path: AnyPath, *, durable: bool, mode: int = SHARED, scratch: AnyPath | None = None, name: str = ""
) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once the block ends well. It is written as `name` in `scratch`."""
    if isinstance(path, S3Path):
        with _uploading(path) as file:
            yield file
        return
    temporary = Path(str(scratch or path.parent)) / ((name or path.name) + UNCOMMITTED_SUFFIX)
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


@contextlib.contextmanager
def _uploading(path: S3Path) -> Iterator[BinaryIO]:
    """By way of a temporary file, since an upload that has begun cannot be called off."""
    with tempfile.TemporaryFile() as file:
        yield file
        file.flush()
        size = os.fstat(file.fileno()).st_size
        path.write_bytes(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else b"")


def output_error(error: OSError, folder: AnyPath) -> OutputError:
    remedy = (
        ADVICE if isinstance(error, StorageError) else _REMEDIES.get(error.errno or 0, "Remove the cause")
    )
    failure = OutputError(
        f"cannot write to {folder}: {type(error).__name__}: {error}. {remedy}, then run the same call again. "
        "Finished shards are kept."
    )
    failure.__cause__ = error
    return failure


@contextlib.contextmanager
def writing_to(folder: AnyPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise output_error(error, folder) from error
