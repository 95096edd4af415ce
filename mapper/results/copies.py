"""The cache's copies of users' inputs, which all the jobs over one input share.

A job writes a copy into its own folder. The shelf holds one more link to it, and a note for each block of rows.
"""

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ..fs.paths import fs_of
from ..fs.vanishing import despite_removal
from .layout import COPIES_NAME, SHARD_NAME
from .segments import Part, damage_to

_NOTE_NAME = re.compile(r"[0-9a-f]{32}\.json")
_SCRATCH_NAME = re.compile(r"[0-9a-f]{32}\.tmp")


class Copy(NamedTuple):
    """Some columns of a block."""

    fields: Sequence[str]
    """A hash of each column's name and type."""
    parts: Sequence[Part]
    synced_at: Sequence[int]
    """Each part's modification time, or 0 if it was never synced."""


class Shelf:
    def __init__(self, cache_dir: Path) -> None:
        self.folder = cache_dir / COPIES_NAME

    def _listed(self, key: str) -> list[Copy]:
        try:
            copies = [
                Copy(fields, [Part(**{**part, "columns": tuple(part["columns"])}) for part in parts], times)
                for fields, parts, times in json.loads((self.folder / f"{key}.json").read_bytes())
            ]
            return [one for one in copies if all(SHARD_NAME.fullmatch(part.path) for part in one.parts)]
        except (OSError, ValueError, TypeError, KeyError):
            return []

    def copies_of(self, key: str, suspects: Container[str]) -> list[Copy]:
        """Those that are whole, newest first. A file is read only if there is reason for doubt."""

        def is_whole(part: Part, synced_at: int) -> bool:
            path = self.folder / part.path
            is_doubtful = part.path in suspects or path.stat().st_mtime_ns != synced_at
            return not damage_to(part, path, thorough=is_doubtful)

        found = []
        for copy in self._listed(key):
            with contextlib.suppress(OSError):
                found += [copy] * all(map(is_whole, copy.parts, copy.synced_at))
        return found

    def add(self, key: str, fields: Sequence[str], paths: dict[Part, Path], durable: bool) -> None:
        """Does nothing where there are no links: the job's own copy then serves it alone."""

        def link() -> None:
            self.folder.mkdir(exist_ok=True)
            for part, path in paths.items():
                with contextlib.suppress(FileExistsError):
                    os.link(path, self.folder / part.path)

        with contextlib.suppress(OSError):
            despite_removal(link)
            times = [path.stat().st_mtime_ns * durable for path in paths.values()]
            others = [one for one in self._listed(key) if not set(one.fields) <= set(fields)]
            note = [
                (one.fields, list(map(dataclasses.asdict, one.parts)), one.synced_at)
                for one in (Copy(fields, list(paths), times), *others)
            ]
            scratch = self.folder / os.urandom(16).hex()  # Another job may be writing the same.
            with fs_of(scratch).replacing(
                self.folder / f"{key}.json", durable=False, scratch=scratch
            ) as file:
                file.write(json.dumps(note).encode())

    def files(self, names: re.Pattern[str] = SHARD_NAME) -> Iterator[Path]:
        return (path for path in self.folder.glob("*") if names.fullmatch(path.name))

    def tidy(self) -> None:
        """Remove the copies that no job links."""
        with contextlib.suppress(OSError):
            for path in list(self.files()):
                if path.stat().st_nlink == 1:
                    path.unlink()
            for note in [*self.files(_NOTE_NAME), *self.files(_SCRATCH_NAME)]:
                copies = self._listed(note.stem)
                if not any((self.folder / part.path).exists() for one in copies for part in one.parts):
                    note.unlink()
            self.folder.rmdir()
