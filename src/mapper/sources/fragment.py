"""A fragment is one file's worth of rows. It is small, pickles, and opens in any process."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..errors import InputError, MapperError
from .mapping import map_file, release_pages


class Reader(ABC):
    seek_rows: Sequence[int]
    """The rows at which reading can start, in order."""
    decodes = False
    """Whether a batch costs time and memory to make, instead of being a view of the file."""

    def __init__(self, path: str) -> None:
        self._mapped = map_file(path)

    @abstractmethod
    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        """From `seek_rows[seek_index]` to the end."""

    def all_batches(self) -> Iterator[pa.RecordBatch]:
        for batch in self.batches(0):
            yield batch
            self.release_pages()

    def release_pages(self) -> None:
        release_pages(self._mapped)


class Fragment(ABC):
    rows: int
    size: int
    """Roughly its bytes in memory."""

    @property
    @abstractmethod
    def path(self) -> str: ...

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
        self.check()  # A change is the likelier cause, and the clearer message.
        return self.unreadable(error)

    def pruned(self, names: Sequence[str]) -> Fragment:
        return self

    def unpack(self) -> bool:
        """Make a copy that is cheap to read out of order, which `open` then uses. False if it cannot."""
        return False


@dataclass(frozen=True)
class Stamp:
    """What identifies a file's contents without reading them."""

    path: str
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: str) -> Stamp:
        stat = os.stat(path)
        return cls(os.path.realpath(path), stat.st_size, stat.st_mtime_ns)

    def check(self) -> None:
        try:
            stat = os.stat(self.path)
        except OSError as error:
            raise InputError(
                f"the input {self.path} was there when it was loaded, but now: {error.strerror}. "
                "Put it back as it was, or load the dataset again."
            ) from None
        if stat.st_mtime_ns != self.mtime_ns or stat.st_size != self.size:
            raise InputError(
                f"the input {self.path} has changed since it was loaded. "
                "Put it back as it was, or load the dataset again."
            )


@dataclass(frozen=True)
class InputFile(Fragment):
    stamp: Stamp
    rows: int
    size: int

    @property
    def path(self) -> str:
        return self.stamp.path

    def check(self, *, is_open: bool = False) -> None:
        self.stamp.check()

    def unreadable(self, error: Exception) -> MapperError:
        return unreadable_input(self.stamp.path, error)


def unreadable_input(path: str, reason: object) -> InputError:
    return InputError(
        f"cannot read {path}: {str(reason).strip().rstrip('.')}. "
        "If the file was cut short or damaged, copy or write it again."
    )
