"""What a file held at some moment, in a form that is cheap to check: its times, and a hash for when they move.

A `Stamp` goes by size and modification time, which a copy can keep. A file's change time cannot be set.
"""

import enum
import os
import re
import stat
import time
from collections.abc import Sequence
from typing import NamedTuple

import xxhash

from .paths import fs_of, stamp_of

WHOLE_BYTES = 64 << 20
"""A larger file is known by samples."""
PINNED_WHOLE_BYTES = 1 << 20
SAMPLE_BYTES = 16 << 10
MAX_SAMPLES = 64
READ_BYTES = 1 << 20
CLOCK_TICK_NS = 20_000_000
ABSENT, FOLDER = -1, -2
"""In place of a size."""

_VARIABLES_FILE = re.compile(r"(\A|/)(\.env(\.\w+)?|[^/]+\.env)\Z")
_SECRET_LINE = re.compile(rb"^[^=\n]*(KEY|TOKEN|SECRET|PASSWORD)[^=\n]*=.*\n?", re.IGNORECASE | re.MULTILINE)


class Mark(NamedTuple):
    path: str
    """A relative one is found from the working folder of whoever checks it."""
    size: int
    mtime_ns: int = 0
    ctime_ns: int = 0
    inode: int = 0
    digest: str = ""
    """Of samples, it ends in a slash and their number."""
    is_pinned: bool = False
    """Whether rows name the file's size and time. Under others, it is another value and not a changed one."""


class Likeness(enum.Enum):
    SAME = enum.auto()
    """Or the file is gone, and nothing can be said against it."""
    CHANGED = enum.auto()
    SAME_SAMPLES = enum.auto()


def mark_of(path: str, whole_bytes: int = WHOLE_BYTES) -> Mark | None:
    """None for what is not a regular file, or cannot be read."""
    if not fs_of(path).can_map:
        stamp = stamp_of(path)
        return Mark(path, stamp.size, digest=repr(stamp))
    try:
        if not stat.S_ISREG((found := os.stat(path)).st_mode):
            return None
        samples = 0 if found.st_size <= whole_bytes else min(max(whole_bytes // SAMPLE_BYTES, 2), MAX_SAMPLES)
        # A second write within the same tick of the kernel's clock would leave the times as they are.
        is_fresh = not samples and abs(time.time_ns() - found.st_ctime_ns) < CLOCK_TICK_NS
        times = found.st_mtime_ns, 0 if is_fresh else found.st_ctime_ns
        return Mark(path, found.st_size, *times, found.st_ino, _digest(path, found.st_size, samples))
    except FileNotFoundError:
        return Mark(path, ABSENT)
    except (OSError, ValueError):
        return None


def pinned_mark_of(path: str) -> Mark | None:
    """Each shard that reads one member of a tar makes a mark of all of it, which must therefore be cheap."""
    mark = mark_of(path, PINNED_WHOLE_BYTES)
    return mark._replace(is_pinned=True) if mark and mark.size != ABSENT else None


def marks_of(paths: Sequence[str], budget_bytes: int) -> list[Mark]:
    """Reads little more than the budget: past it, the larger files are sampled."""
    sizes = sorted(os.path.getsize(path) for path in paths if os.path.isfile(path))
    whole_bytes = budget_bytes
    for done, size in enumerate(sizes):
        if size > (share := budget_bytes // (len(sizes) - done)) and sum(sizes[done:]) > budget_bytes:
            whole_bytes = share
            break
        budget_bytes -= size
    return [mark for path in paths if (mark := mark_of(path, whole_bytes))]


def change_time_of(path: str) -> int:
    """For the key of a copy that is cheap to make again."""
    return os.stat(path).st_ctime_ns if fs_of(path).can_map else 0


def listing_of(folder: str) -> Mark | None:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith((".", "__pycache__")))
    except (OSError, ValueError):
        return None
    return Mark(folder, FOLDER, digest=xxhash.xxh3_64_hexdigest(ascii(names).encode()))


def likeness(mark: Mark, path: str) -> Likeness:
    """Of the file at `path` to the mark."""
    try:
        if not fs_of(path).can_map:
            return Likeness.SAME if mark_of(path) == mark else Likeness.CHANGED
        if mark.size == FOLDER:
            return Likeness.SAME if (listing_of(path) or mark).digest == mark.digest else Likeness.CHANGED
        if not stat.S_ISREG((found := os.stat(path)).st_mode):
            return Likeness.SAME
        if (found.st_size, found.st_mtime_ns, found.st_ctime_ns) == mark[1:4]:
            return Likeness.SAME
        if found.st_size != mark.size and not _VARIABLES_FILE.search(path):
            return Likeness.CHANGED
        samples = int(mark.digest.partition("/")[2] or 0)
        if _digest(path, found.st_size, samples) != mark.digest:
            return Likeness.CHANGED
    except (FileNotFoundError, NotADirectoryError):
        return Likeness.SAME
    except PermissionError:
        return Likeness.CHANGED
    return Likeness.SAME_SAMPLES if samples else Likeness.SAME


def _digest(path: str, size: int, samples: int) -> str:
    hasher, fd = xxhash.xxh3_64(), os.open(path, os.O_RDONLY)
    try:
        if samples:
            for number in range(samples):
                hasher.update(
                    os.pread(fd, SAMPLE_BYTES, max(size - SAMPLE_BYTES, 0) * number // (samples - 1))
                )
            return f"{hasher.hexdigest()}/{samples}"
        if _VARIABLES_FILE.search(path):
            return xxhash.xxh3_64_hexdigest(_SECRET_LINE.sub(b"", os.read(fd, size)))
        while size > 0 and (block := os.read(fd, min(size, READ_BYTES))):
            hasher.update(block)
            size -= len(block)
        return hasher.hexdigest()
    finally:
        os.close(fd)
