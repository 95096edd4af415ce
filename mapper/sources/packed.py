"""Files that must be fetched or decoded to be read. In order that is done in place; a shuffle copies them once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import MapperError, OutputError
from ..fs.errors import reading
from ..fs.marks import change_time_of
from ..fs.paths import fs_of, stamp_of
from ..results.converted import converted_path, make_once
from ..stored import stored
from .formats.arrow import inspect_stream
from .fragment import Fragment, InputFile, Reader
from .streams import write_stream

SLIGHT_BYTES = 16 << 10
"""These are decoded in about the time that it takes to look for a copy."""


@stored
@dataclass(frozen=True)
class PackedFile(Fragment):
    packed: Fragment
    cache_dir: str
    rows: int
    size: int

    @classmethod
    def of(cls, packed: Fragment, cache_dir: Path) -> PackedFile:
        return cls(packed, str(cache_dir), packed.rows, packed.size)

    @property
    def path(self) -> str:
        return self.packed.path

    def check(self, *, is_open: bool = False) -> None:
        self.packed.check(is_open=is_open)

    def unreadable(self, error: Exception) -> MapperError:
        return self.packed.unreadable(error)

    @property
    def _copy(self) -> Path:
        identity: object = self.path  # A shard's name is never used twice.
        if isinstance(self.packed, InputFile):
            identity = [type(self.packed).__name__, vars(self.packed.stamp), change_time_of(self.path)]
        return converted_path(self.cache_dir, ["unpacked", identity, getattr(self.packed, "columns", None)])

    @property
    def _is_worth_a_copy(self) -> bool:
        return self.size > SLIGHT_BYTES or not fs_of(self.path).can_map

    def open(self) -> Reader:
        if not self._is_worth_a_copy:
            return self.packed.open()
        try:
            return inspect_stream(stamp_of(self._copy))[1].open()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return self.packed.open()

    def pruned(self, names: Sequence[str]) -> Fragment:
        pruned = self.packed.pruned(names)
        return self if pruned is self.packed else dataclasses.replace(self, packed=pruned)

    def unpack(self) -> bool:
        def write(file: BinaryIO) -> None:
            with reading():  # Or the store's failure would pass for the cache's.
                batches = self.packed.open().all_batches()
                first = next(batches)
                write_stream(file, first.schema, itertools.chain([first], batches))
            self.check()

        if not self._is_worth_a_copy:
            return False
        try:
            make_once(self._copy, write)
        except OutputError:
            return False  # With no room in the cache, reading is slow but still right.
        return True
