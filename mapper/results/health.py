"""Decide which stored shards can be trusted."""

import contextlib
import json
from collections.abc import Iterable, Mapping

from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..fs.vanishing import despite_removal
from .layout import Layout
from .segments import Part, damage_to


def find_damage(
    layout: Layout, files: Mapping[Part, bool], listed_in: AnyPath, *, thorough: bool = False
) -> dict[str, str]:
    """What is wrong with each damaged shard, by name. `files` says of each whether it was synced.

    Unless `thorough`, a shard is read only if there is reason for doubt: it was never synced, it was
    touched after the file that lists it, or an earlier thorough look found it damaged.
    """
    suspects = reported(layout)
    listed_at_ns, locate = _changed_at_ns(listed_in), layout.locator()

    def examine(entry: tuple[Part, bool]) -> tuple[str, str | None]:
        part, is_durable = entry
        path = locate(part.path)
        is_doubtful = not is_durable or part.path in suspects or _changed_at_ns(path) > listed_at_ns
        return part.path, damage_to(part, path, thorough=thorough or is_doubtful)

    return {name: problem for name, problem in layout.fs.each(examine, files.items()) if problem}


def report_damage(layout: Layout, names: Iterable[str]) -> None:
    """Leave word for the next run of the job, which could not afford to read every shard."""
    report = json.dumps(sorted(names)).encode()

    def write() -> None:
        layout.work.mkdir(exist_ok=True)
        with layout.fs.replacing(layout.damage_report, durable=True) as file:
            file.write(report)

    with contextlib.suppress(OSError):
        despite_removal(write)


def reported(layout: Layout) -> set[str]:
    try:
        return set(json.loads(layout.damage_report.read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()


def _changed_at_ns(path: AnyPath) -> int:
    try:
        if not fs_of(path).can_append and path.is_dir():  # A journal.
            return max(map(_changed_at_ns, path.iterdir()), default=0)
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
