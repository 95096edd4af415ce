"""A value's way to bytes that stay where they lie: in a file, or in a part of one.

A reference is text, and stands where a path would. Its fields are joined by NUL, which no path holds, so code that
takes it for a path fails. It names one version of its file: other bytes make it another value, or an error.
"""

import os
from typing import NamedTuple
from urllib.parse import quote_from_bytes, unquote_to_bytes

from ..errors import ChangedFileError
from .errors import reading
from .paths import fs_of

MARK = "\0"
MAX_BYTES = 2**31 - 2**20
"""An Arrow value holds little more."""


class TooLargeFile(ValueError):
    pass


def as_text(name: str) -> str:
    """A name that is not UTF-8, as Arrow can hold it."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def size_in(version: str) -> int:
    return int(version.partition(":")[0])


def to_file(path: str, version: str) -> str:
    if (name := as_text(path)) == path:
        return f"{path}{MARK}{version}"
    return to_part(name, path, version, 0, size_in(version))


def to_part(name: str, path: str, version: str, offset: int, size: int) -> str:
    return MARK.join((name, version, quote_from_bytes(os.fsencode(path)), str(offset), str(size)))


class Reference(NamedTuple):
    name: str
    """The path that users see."""
    version: str
    path: str
    offset: int
    size: int

    @classmethod
    def parse(cls, text: str) -> "Reference":
        name, version, *part = text.rsplit(MARK, 4)  # From the end, since a member's name may hold anything.
        if not part:
            return cls(name, version, name, 0, size_in(version))
        return cls(name, version, os.fsdecode(unquote_to_bytes(part[0])), int(part[1]), int(part[2]))

    @property
    def label(self) -> str:
        return self.name if self.name == as_text(self.path) else f"{self.name} in {self.path}"

    def check(self) -> None:
        try:
            with reading():
                if not fs_of(self.path).has_version(self.path, self.version):
                    raise self._error("has changed since it was loaded")
        except OSError as error:
            raise self._error(f"was there when it was loaded, but now: {error.strerror}") from None

    def read(self) -> bytes:
        if self.size > MAX_BYTES:
            raise TooLargeFile(
                f"{self.label} has {self.size:,} bytes, and a value holds at most {MAX_BYTES:,}"
            )
        try:
            with reading(), fs_of(self.path).by_offset(self.path) as (read, _):
                data = read(self.size, self.offset)
        except PermissionError:
            raise ChangedFileError(
                f"cannot read {self.path}: permission denied. Check its permissions."
            ) from None
        except OSError as error:
            raise self._error(f"was there when it was loaded, but now: {error.strerror}") from None
        self.check()  # Afterwards, so that a change during the read shows.
        return data

    def _error(self, change: str) -> ChangedFileError:
        return ChangedFileError(
            f"the input {self.path} {change}. Put it back as it was, or load its dataset and run its jobs again."
        )
