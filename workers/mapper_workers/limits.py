"""How many CPUs and how much memory this process may use, under cgroups v1 or v2 or neither."""

import math
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    available_bytes: int
    total_bytes: int


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        words = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and words[0].isdigit():
            cpus = min(cpus, math.ceil(int(words[0]) / int(words[1])))
    return max(cpus, 1)


def process_bytes(pid: int) -> int:
    """A process's own memory. Plain RSS would also count the input files that it has mapped."""
    if pages := _words(Path(f"/proc/{pid}/statm")):
        return (int(pages[1]) - int(pages[2])) * mmap.PAGESIZE
    import psutil  # Only without /proc: a worker should not pay for this import.

    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


class MemoryGauge:
    """Reads what is left of the machine's memory, or of the tightest enclosing cgroup's."""

    def __init__(self) -> None:
        import psutil

        self._virtual_memory = psutil.virtual_memory
        self._folders = list(_cgroup_folders("memory"))
        machine_bytes = psutil.virtual_memory().total
        self._limits: dict[Path, int] = {}
        for folder in self._folders:
            words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
            if words and words[0].isdigit() and int(words[0]) < machine_bytes:
                self._limits[folder] = int(words[0])

    def read(self) -> Memory:
        machine = self._virtual_memory()
        readings = [Memory(machine.available, machine.total)]
        for folder, limit in self._limits.items():
            # Not memory.current: that counts the page cache, which the kernel gives back on demand.
            stat = _counters(folder / "memory.stat")
            used = sum(stat.get(name, 0) for name in _UNRECLAIMABLE["anon" in stat])
            readings.append(Memory(max(limit - used, 0), limit))
        return min(readings)

    def kernel_kills(self) -> int:
        """A count that rises when the kernel kills a process of this cgroup for want of memory."""
        for folder in self._folders:
            for name in ("memory.events", "memory.oom_control"):
                if (kills := _counters(folder / name).get("oom_kill")) is not None:
                    return kills
        return 0


_UNRECLAIMABLE = {True: ("anon", "shmem"), False: ("total_rss", "total_shmem")}


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the limit."""
    for line in _text(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
        parts = Path(path).parts[1:]
        # In a container only the last of these may exist: the mount is then the cgroup itself.
        for depth in range(len(parts), -1, -1):
            if (folder := mount.joinpath(*parts[:depth])).is_dir():
                yield folder


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _counters(path: Path) -> dict[str, int]:
    words = _words(path)
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False)}
