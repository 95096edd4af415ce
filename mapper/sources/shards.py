"""A result's shards. Apart from `results`, so that a worker reads them without importing pydantic."""

import os
from dataclasses import dataclass

import pyarrow as pa

from ..errors import CorruptDataError, MapperError
from ..fs.errors import reading
from ..fs.paths import stamp_of
from ..stored import stored
from .formats.arrow import FileReader
from .fragment import Fragment, Reader


@stored
@dataclass(frozen=True)
class Shard(Fragment):
    folder: str
    name: str
    rows: int
    size: int

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"

    def open(self) -> Reader:
        reader = FileReader(self.path)
        if reader.seek_rows[-1] != self.rows:
            raise pa.ArrowInvalid(f"it has {reader.seek_rows[-1]:,} rows instead of {self.rows:,}")
        return reader

    def _present_size(self, is_open: bool) -> int:
        return os.stat(self.path).st_size

    def check(self, *, is_open: bool = False) -> None:
        try:
            size = self._present_size(is_open)
        except FileNotFoundError:
            if is_open:
                return  # The mapping still holds the old rows.
            raise CorruptDataError(
                f"the shard {self.path} is missing. If the result was replaced or moved since it was opened, "
                "load it again. Otherwise run its job again, which recomputes only what is missing."
            ) from None
        if size != self.size:
            raise self.unreadable(ValueError(f"it has {size:,} bytes instead of {self.size:,}"))

    def unreadable(self, error: Exception) -> MapperError:
        return CorruptDataError(
            f"the shard {self.path} is damaged: {error}. Run `mapper verify` on its folder, then its job "
            "again, which recomputes only the damaged shards."
        )


@stored
class RemoteShard(Shard):
    def _present_size(self, is_open: bool) -> int:
        if is_open:
            return self.size  # Nothing is mapped, and a fetch that comes short says so.
        with reading():
            return stamp_of(self.path).size
