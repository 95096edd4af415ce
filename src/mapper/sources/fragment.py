"""A fragment is one file's worth of rows. It is small, pickles, and opens in any process."""

from __future__ import annotations

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from ..errors import InputError, MapperError


class Reader(ABC):
    seek_rows: Sequence[int]
    """The rows at which reading can start, in order."""

    @abstractmethod
    def batches(self, seek_index: int) -> Iterator[pa.RecordBatch]:
        """From `seek_rows[seek_index]` to the end."""

    def release_pages(self) -> None:  # noqa: B027
        pass


class Fragment(ABC):
    rows: int
    size: int
    """Roughly its bytes in memory."""

    @property
    @abstractmethod
    def path(self) -> str | None: ...

    @abstractmethod
    def open(self) -> Reader: ...

    @abstractmethod
    def check(self, *, is_open: bool = False) -> None:
        """Raise unless reading would give the rows that the fragment was made from."""

    @abstractmethod
    def unreadable(self, error: Exception) -> MapperError: ...

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            if isinstance(error, MemoryError):
                raise
            self.check()  # A change is the likelier cause, and the clearer message.
            raise self.unreadable(error) from error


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
        if (stat.st_size, stat.st_mtime_ns) != (self.size, self.mtime_ns):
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

    def describe(self) -> dict[str, Any]:
        return {**vars(self.stamp), "rows": self.rows}


def unreadable_input(path: str, reason: object) -> InputError:
    return InputError(
        f"cannot read {path}: {str(reason).strip().rstrip('.')}. "
        "If the file was cut short or damaged, copy or write it again."
    )
