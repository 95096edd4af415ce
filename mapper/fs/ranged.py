"""An object in a store as a file, read by ranges."""

import errno
import io
import os
from collections.abc import Callable

from .errors import StorageError

MIN_FETCH_BYTES = 64 << 10
MAX_READ_AHEAD_BYTES = 8 << 20
MAX_SKIPPED_BYTES = 512 << 10


class RangedFile(io.IOBase):
    """Reads further ahead the longer reading goes on in order."""

    def __init__(
        self,
        address: str,
        size: int,
        fetch: Callable[[int, int], bytes],
        after_fetch: Callable[[], None] | None = None,
    ) -> None:
        """`after_fetch` may raise to refuse the bytes: a request is not tied to one version."""
        self.size = size
        self._address, self._fetch, self._after_fetch = address, fetch, after_fetch
        self._position = self._block_start = 0
        self._block = memoryview(b"")

    def read_at(self, count: int, offset: int) -> bytes:
        """One request. Any thread may call this."""
        if offset < 0 or (count := min(count, self.size - offset)) <= 0:
            return b""
        data = self._fetch(count, offset)
        if self._after_fetch is not None:
            self._after_fetch()
        if len(data) != count:
            raise StorageError(
                errno.EIO, "the answer was cut short, or is not the range asked for", self._address
            )
        return data

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        if stop <= start:
            return b""
        # A short skip, as over a member of a tar, is still in order.
        is_in_order = 0 <= start - self._block_start <= len(self._block) + MAX_SKIPPED_BYTES
        known = self._block[start - self._block_start : stop - self._block_start] if is_in_order else b""
        rest: bytes | memoryview = b""
        if missing := stop - start - len(known):
            ahead = min(2 * len(self._block), MAX_READ_AHEAD_BYTES) if is_in_order else 0
            self._block = memoryview(self.read_at(max(missing, ahead, MIN_FETCH_BYTES), stop - missing))
            self._block_start, rest = stop - missing, self._block[:missing]
        self._position = stop
        return b"".join((known, rest))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
