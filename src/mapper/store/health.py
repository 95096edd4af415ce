"""Decide which stored shards can be trusted."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from .files import replacing
from .layout import Layout
from .segments import Segment, damage_to


def find_damage(
    layout: Layout, segments: Iterable[Segment], listed_in: Path, *, thorough: bool = False
) -> dict[str, str]:
    """What is wrong with each damaged shard, by name.

    Unless `thorough`, a shard is read only if there is reason for doubt: it was never synced, it was
    touched after the file that lists it, or an earlier thorough look found it damaged.
    """
    suspects = _reported(layout)
    listed_at_ns = _changed_at_ns(listed_in)
    damage = {}
    for segment in segments:
        for part in segment.parts:
            path = layout.locate(part.path)
            is_doubtful = not segment.durable or part.path in suspects or _changed_at_ns(path) > listed_at_ns
            if problem := damage_to(part, path, thorough=thorough or is_doubtful):
                damage[part.path] = problem
    return damage


def report_damage(layout: Layout, names: Iterable[str]) -> None:
    """Leave word for the next run of the job, which could not afford to read every shard."""
    with contextlib.suppress(OSError):
        layout.work.mkdir(exist_ok=True)
        with replacing(layout.damage_report, durable=True) as file:
            file.write(json.dumps(sorted(names)).encode())


def _reported(layout: Layout) -> set[str]:
    try:
        return set(json.loads(layout.damage_report.read_bytes()))
    except (OSError, ValueError, TypeError):
        return set()


def _changed_at_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return 0
