"""What identifies a file's contents without reading them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..errors import InputError
from ..stored import stored
from .errors import StorageError, unreachable


@stored
@dataclass(frozen=True)
class Stamp:
    path: str
    size: int
    mtime_ns: int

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
