"""What identifies a file's contents without reading them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from ..errors import InputError
from ..storage.paths import is_remote
from ..storage.s3_client import StorageError, unreachable
from ..storage.s3_files import SCHEME, RangedFile


@dataclass(frozen=True)
class Stamp:
    path: str
    size: int
    mtime_ns: int

    @staticmethod
    def of(path: str) -> Stamp:
        if is_remote(path):
            file = RangedFile(path.removeprefix(SCHEME))
            return _ObjectStamp(path, file.size, 0, file.etag)
        stat = os.stat(path)
        return Stamp(os.path.realpath(path), stat.st_size, stat.st_mtime_ns)

    @staticmethod
    def described_by(file: dict[str, Any]) -> Stamp:
        values = file["path"], file["size"], file["mtime_ns"]
        return _ObjectStamp(*values, file["etag"]) if "etag" in file else Stamp(*values)

    def _is_current(self) -> bool:
        stat = os.stat(self.path)
        return stat.st_mtime_ns == self.mtime_ns and stat.st_size == self.size

    def check(self) -> None:
        try:
            if self._is_current():
                return
            change = "has changed since it was loaded"
        except StorageError as error:
            raise unreachable(error) from None
        except OSError as error:
            change = f"was there when it was loaded, but now: {error.strerror}"
        raise InputError(f"the input {self.path} {change}. Put it back as it was, or load the dataset again.")


@dataclass(frozen=True)
class _ObjectStamp(Stamp):
    """Has no time: S3 keeps whole seconds only, and the same bytes uploaded again are the same input."""

    etag: str

    def _is_current(self) -> bool:
        return Stamp.of(self.path) == self
