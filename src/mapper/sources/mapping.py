"""Files mapped into memory, whose pages can be given back once they have been read."""

from __future__ import annotations

import ctypes
import mmap
import os

import pyarrow as pa

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def map_file(path: str) -> pa.Buffer:
    """Keeps no file descriptor. The mapping lasts as long as any array that points into it."""
    with pa.memory_map(os.fsencode(path)) as file:
        return file.read_buffer()


def release_pages(mapped: pa.Buffer) -> None:
    """Values stay valid: the kernel maps a page in again if it is touched."""
    if mapped.size:
        _madvise(mapped.address, mapped.size, mmap.MADV_DONTNEED)


def mapped_resident_bytes() -> int | None:
    """How much of this process's resident memory is pages of files, where the system says."""
    try:
        with open("/proc/self/statm", "rb", buffering=0) as file:
            return int(file.read(256).split()[2]) * mmap.PAGESIZE
    except OSError:
        return None


def spare_mappings() -> int | None:
    """How many more files this process may map."""
    try:
        with open("/proc/sys/vm/max_map_count") as limit, open("/proc/self/maps", "rb") as maps:
            return int(limit.read()) - sum(1 for _ in maps)
    except OSError:
        return None
