"""A fragment is one file's worth of rows. It is small, pickles, and opens in any process."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from ..errors import MapperError
from ..fs.errors import StorageError, unreachable, unreadable_input
from ..fs.interface import Stamp
from ..fs.mapping import map_file, release_pages
from ..fs.paths import fs_of


class Reader(ABC):
    seek_rows: Sequence[int]
    """The rows at which reading can start, in order."""
    decodes: bool
    """Whether a batch costs time and memory to make, instead of being a view of the file."""

    def __init__(self, path: str, check: Callable[[], None] | None = None) -> None:
        """`check` follows each fetch from a store, where an object can be replaced while it is open."""
        self._path = path
        self._check = check
        self.mapped = map_file(path) if fs_of(path).can_map else None
        self.decodes = self.mapped is None

    def _new_file(self) -> pa.NativeFile:
        if self.mapped is None:
            return pa.PythonFile(fs_of(self._path).open(self._path, self._check), "r")
        return pa.BufferReader(self.mapped.buffer)

    @abstractmethod
    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        """From `seek_rows[seek_index]` to the end."""

    def all_batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self.batches(0):
            yield batch
            self.release_pages()

    def release_pages(self) -> None:
        if self.mapped is not None:
            release_pages(self.mapped.buffer)


class Fragment(ABC):
    rows: int
    size: int
    """Roughly its bytes in memory."""
    is_known_by_size: ClassVar[bool] = False
    """Whether, once its file is open, `check` asks only that it still has `size` bytes."""

    @property
    @abstractmethod
    def path(self) -> str: ...

    def present_path(self) -> str:
        """Where the file is, should it have moved."""
        return self.path

    @abstractmethod
    def open(self) -> Reader: ...

    @abstractmethod
    def check(self, *, is_open: bool = False) -> None:
        """Raise unless reading would give the rows that the fragment was made from."""

    @abstractmethod
    def unreadable(self, error: Exception) -> MapperError: ...

    def explain(self, error: Exception) -> Exception:
        if isinstance(error, MemoryError) or "Cannot allocate memory" in str(error):  # No fault of the file.
            return MemoryError(
                f"no memory, or no mapping (vm.max_map_count), is left to read {self.path}: {error}"
            )
        if isinstance(error, StorageError):
            return unreachable(error)
        self.check()  # A change is the likelier cause, and the clearer message.
        return self.unreadable(error)

    def pruned(self, names: Sequence[str]) -> Fragment:
        return self

    def unpack(self) -> bool:
        """Make a copy that is cheap to read out of order, which `open` then uses. False if it cannot."""
        return False


@dataclass(frozen=True)
class InputFile(Fragment):
    stamp: Stamp
    rows: int
    size: int

    @property
    def path(self) -> str:
        return self.stamp.path

    def check(self, *, is_open: bool = False) -> None:
        if not is_open or fs_of(self.path).can_map:  # Or else its reader checks each fetch.
            self.stamp.check()

    def unreadable(self, error: Exception) -> MapperError:
        return unreadable_input(self.stamp.path, error)
