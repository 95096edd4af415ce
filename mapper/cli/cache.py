"""`mapper cache list` and `mapper cache clean`."""

import dataclasses
import json
import time
from pathlib import Path

from ..config import Config
from ..messages import bytes_text, count_text, duration_text, printable
from ..results import upkeep


def _line(entry: upkeep.Entry, size: int) -> str:
    idle = duration_text(max(time.time() - entry.last_used, 0))
    sizes = f"{bytes_text(size):>8}  {bytes_text(entry.size + entry.shared - size):>8}"
    return printable(f"{entry.state:10}  {sizes}  {idle:>7}  {entry.name:20}  {entry.path}")


def _print_table(entries: dict[upkeep.Entry, int]) -> None:
    if entries:
        print(f"{'state':10}  {'frees':>8}  {'shared':>8}  {'unused':>7}  {'function':20}  path")
        print("\n".join(_line(*pair) for pair in entries.items()))


def list_entries(cache_dir: Path | None, as_json: bool) -> bool:
    cache_dir = cache_dir or Config().cache_dir
    entries, space = upkeep.survey_cache(cache_dir)
    if as_json:
        listed = [dataclasses.asdict(entry) for entry in entries]
        print(json.dumps({"cache_dir": str(cache_dir), "size": space.total, "entries": listed}, indent=2))
        return True
    _print_table({entry: entry.size for entry in entries})
    print(printable(f"{count_text(len(entries), 'item')}, {bytes_text(space.total)}, in {cache_dir}"))
    return True


def clean(
    cache_dir: Path | None,
    as_json: bool,
    everything: bool,
    older_than: float | None,
    keep_under: int | None,
    dry_run: bool,
) -> bool:
    cache_dir = cache_dir or Config().cache_dir
    entries, space = upkeep.survey_cache(cache_dir)
    removable = upkeep.removable(entries, cache_dir, everything=everything)
    chosen, total = upkeep.chosen(removable, space, older_than, keep_under), space.total
    left, freed = [entry for entry in entries if entry not in chosen], sum(chosen.values())
    if not dry_run:
        for entry in chosen:
            upkeep.remove(entry)
        upkeep.tidy(cache_dir, everything=everything and (older_than, keep_under) == (None, None))
        left, space = upkeep.survey_cache(cache_dir)
        freed = max(freed + total - space.total, 0)
    removed = len({entry.path for entry in chosen} - {entry.path for entry in left})
    if as_json:
        listed = [dataclasses.asdict(entry) for entry in left]
        print(
            json.dumps(
                {"freed_bytes": freed, "removed": removed, "dry_run": dry_run, "spared": listed}, indent=2
            )
        )
        return True
    _print_table(chosen if dry_run else {})
    verb = "Would free" if dry_run else "Freed"
    print(f"{verb} {bytes_text(freed)} ({freed:,} bytes) in {count_text(removed, 'item')}.")
    within_limits = {entry.path for entry in removable if entry not in chosen}
    spared = [entry for entry in left if entry.path not in within_limits]
    for entry in spared:
        why = ", and another job needs it" * (entry.state in upkeep.SAFE_TO_REMOVE)
        print(printable(f"Spared {entry.path} ({entry.state}{why})"))
    if not everything and any(entry.state in ("unfinished", "unreadable") for entry in spared):
        print("--all also removes unfinished jobs.")
    return True
