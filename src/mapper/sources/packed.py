"""Files that must be decoded to be read. In order that is done in place; a shuffle unpacks them once."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ..errors import OutputError
from ..store.converted import converted_path, make_once
from .fragment import Fragment, InputFile, Reader, Stamp
from .ipc import inspect_stream, write_stream


@dataclass(frozen=True)
class PackedFile(InputFile):
    packed: InputFile
    cache_dir: str

    @classmethod
    def of(cls, packed: InputFile, cache_dir: Path) -> PackedFile:
        return cls(packed.stamp, packed.rows, packed.size, packed, str(cache_dir))

    @property
    def _copy(self) -> Path:
        return converted_path(
            self.cache_dir, ["unpacked", vars(self.stamp), getattr(self.packed, "columns", None)]
        )

    def open(self) -> Reader:
        try:
            return inspect_stream(Stamp.of(str(self._copy)))[1].open()
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return self.packed.open()

    def pruned(self, names: Sequence[str]) -> Fragment:
        pruned = self.packed.pruned(names)
        return self if pruned is self.packed else dataclasses.replace(self, packed=pruned)  # type: ignore[arg-type]

    def unpack(self) -> bool:
        def write(file: BinaryIO) -> None:
            reader = self.packed.open()
            batches = reader.all_batches()
            first = next(batches)
            write_stream(file, first.schema, itertools.chain([first], batches))
            self.check()

        try:
            make_once(self._copy, write)
        except OutputError:
            return False  # With no room in the cache, reading is slow but still right.
        return True
