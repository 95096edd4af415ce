"""The memory of a worker and its descendants, in which a page that forks share counts once.

Only a walk over a process's pages shows what it shares, and that is slow. Between walks, the kernel's counters
give a least and a most.
"""

import math
import mmap
import re
import time
from pathlib import Path
from typing import NamedTuple

from .limits import process_bytes

TRUSTED_SECONDS = 1.0
TRUSTED_WALKS = 100
"""A slow walk is trusted for this many times its cost. None is for ever: a huge page is only one fault."""

_SIZE_LINE = re.compile(rb"(\w+): +(\d+) kB")


class _Walked(NamedTuple):
    resident_bytes: int
    portion_bytes: int
    """With each shared page divided among those that have it."""
    faults: int


class Family:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.descendants: list[int] = []
        self.trusted_until = -math.inf
        self._resident: dict[int, int] = {}
        self._walked: dict[int, _Walked] = {}

    def look(self) -> None:
        self._resident = {pid: process_bytes(pid) for pid in (self.pid, *self.descendants)}

    def used_bytes(self, allowed_bytes: int) -> int:
        """Over `allowed_bytes` only if the family is."""
        if (summed := sum(self._resident.values())) <= allowed_bytes:
            return summed
        grown = (
            max(then.portion_bytes + self._resident.get(pid, 0) - then.resident_bytes, 0)
            for pid, then in self._walked.items()
        )
        return max(*self._resident.values(), sum(grown))

    def is_in_doubt(self, allowed_bytes: int) -> bool:
        """Whether only a walk can tell if it is over."""
        if not max(self._resident.values()) <= allowed_bytes < sum(self._resident.values()):
            return False
        most = sum(then.portion_bytes for then in self._walked.values())
        for pid, resident in self._resident.items():
            if then := self._walked.get(pid):
                # A write to a shared page copies it, and shows only as a fault.
                faults = max(_faults_of(pid) - then.faults, 0)
                most += max(resident - then.resident_bytes, 0) + faults * mmap.PAGESIZE
            else:
                most += resident
        return most > allowed_bytes or time.monotonic() > self.trusted_until

    def walk(self) -> float:
        """Returns what it cost, in seconds."""
        started = time.thread_time()
        self._walked = {pid: _walk(pid) for pid in self._resident}
        # The pages of one that has ended meanwhile are in the portions of the later ones too.
        self.look()
        seconds = time.thread_time() - started
        self.trusted_until = time.monotonic() + max(TRUSTED_SECONDS, TRUSTED_WALKS * seconds)
        return seconds


def _walk(pid: int) -> _Walked:
    faults, kilobytes = _faults_of(pid), dict(_SIZE_LINE.findall(_read(pid, "smaps_rollup")))
    if b"Pss_Anon" not in kilobytes:  # Where the system does not say, nothing counts as shared.
        return _Walked(resident := process_bytes(pid), resident, faults)
    return _Walked(int(kilobytes[b"Anonymous"]) << 10, int(kilobytes[b"Pss_Anon"]) << 10, faults)


def _faults_of(pid: int) -> int:
    after_name = _read(pid, "stat").rpartition(b")")[2].split()
    return int(after_name[7]) if after_name else 0


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""
