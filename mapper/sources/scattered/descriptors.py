"""The files that rows are read from. Opening one costs more than a row, so a few stay open."""

import os
import resource
import weakref
from collections.abc import Iterable

from ...fs.mapping import identity_of

MAX_KEPT = 256
KEPT_SHARE_OF_LIMIT = 1 / 8

_all_kept: set[int] = set()


class KeptFiles:
    """Descriptors by the caller's own numbers, which are closed only with this object."""

    def __init__(self) -> None:
        self.descriptors: dict[int, int] = {}
        weakref.finalize(self, _close, self.descriptors.values()).atexit = False

    def keep(self, number: int, path: str, identity: tuple[int, ...]) -> None:
        """If the process has room. The first to come stay: at random, any are as good as others."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        room = MAX_KEPT if limit < 0 else min(MAX_KEPT, limit * KEPT_SHARE_OF_LIMIT)
        if len(_all_kept) < room and number not in self.descriptors:
            if identity_of(descriptor := open_to_read(path)) == identity:
                self.descriptors[number] = descriptor
                _all_kept.add(descriptor)
            else:
                os.close(descriptor)


def open_to_read(path: str) -> int:
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Should a pipe have taken the file's place.


def _close(descriptors: Iterable[int]) -> None:
    for descriptor in descriptors:
        _all_kept.discard(descriptor)
        os.close(descriptor)
