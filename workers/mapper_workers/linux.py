"""Process settings that only Linux offers. Elsewhere each of these does nothing."""

import contextlib
import ctypes
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_REUSED_BLOCK_BYTES = 32 << 20


def _call_libc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*map(ctypes.c_long, arguments))


def die_with_parent() -> None:
    _call_libc("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants that outlive their own, so that they can be found and ended."""
    _call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reuse_freed_memory() -> None:
    """Keep freed blocks in the heap. By default every large temporary is mapped and faulted in anew."""
    _call_libc("mallopt", _M_MMAP_THRESHOLD, _REUSED_BLOCK_BYTES)
    _call_libc("mallopt", _M_TRIM_THRESHOLD, _REUSED_BLOCK_BYTES)


def volunteer_for_oom_kill() -> None:
    """When memory runs out the kernel should kill a worker, which is replaced, and not the caller."""
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
