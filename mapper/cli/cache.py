"""`mapper cache list` and `mapper cache clean`."""

import dataclasses
import json
from pathlib import Path

from ..config import Config
from ..messages import bytes_text, count_text, printable
from ..results import upkeep


def list_entries(cache_dir: Path | None, as_json: bool) -> bool:
    cache_dir = cache_dir or Config().cache_dir
    entries = upkeep.entries(cache_dir)
    total = sum(entry.size for entry in entries)
    if as_json:
        listed = [dataclasses.asdict(entry) for entry in entries]
        print(json.dumps({"cache_dir": str(cache_dir), "size": total, "entries": listed}, indent=2))
        return True
    for entry in entries:
        print(printable(f"{entry.state:10}  {bytes_text(entry.size):>8}  {entry.name:20}  {entry.path}"))
    print(printable(f"{count_text(len(entries), 'item')}, {bytes_text(total)}, in {cache_dir}"))
    return True


def clean(cache_dir: Path | None, as_json: bool, everything: bool) -> bool:
    cache_dir = cache_dir or Config().cache_dir
    before = upkeep.entries(cache_dir)
    for entry in upkeep.removable(before, cache_dir, everything=everything):
        upkeep.remove(entry)
    spared = upkeep.entries(cache_dir)
    sizes_left = {entry.path: entry.size for entry in spared}
    freed = sum(max(entry.size - sizes_left.get(entry.path, 0), 0) for entry in before)
    removed = sum(entry.path not in sizes_left for entry in before)
    if as_json:
        listed = [dataclasses.asdict(entry) for entry in spared]
        print(json.dumps({"freed_bytes": freed, "removed": removed, "spared": listed}, indent=2))
        return True
    print(f"Freed {bytes_text(freed)} ({freed:,} bytes) in {count_text(removed, 'item')}.")
    for entry in spared:
        why = ", and another job needs it" * (entry.state in upkeep.SAFE_TO_REMOVE)
        print(printable(f"Spared {entry.path} ({entry.state}{why})"))
    if not everything and any(entry.state in ("unfinished", "unreadable") for entry in spared):
        print("--all also removes unfinished jobs.")
    return True
