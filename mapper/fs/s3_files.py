"""An S3 object as a file: read by ranges, or written as a stream."""

import errno
import io
import os
import time
from collections.abc import Callable
from typing import Any

from .s3_client import S3Error, client, requesting, retries

SCHEME = "s3://"
FIRST_PAUSE_SECONDS = 0.025
MIN_FETCH_BYTES = 64 << 10
MAX_READ_AHEAD_BYTES = 8 << 20
MAX_UNSENT_BYTES = 32 << 20


def client_of(key: str) -> Any:
    """A key here starts with its bucket, as Arrow has it."""
    return client(key.partition("/")[0])


class RangedFile(io.IOBase):
    """Reads further ahead the longer reading goes on in order. It survives a fork."""

    def __init__(self, key: str, after_fetch: Callable[[], None] | None = None) -> None:
        """`after_fetch` may raise to refuse the bytes: Arrow cannot tie a request to one version."""
        self._key = key
        self._after_fetch = after_fetch
        self._handles: dict[int, Any] = {}
        self._position = self._block_start = 0
        self._block = memoryview(b"")
        with requesting(SCHEME + key):
            self.size: int = self._handle().size()
            self.etag: str = self._handle().metadata().get("ETag", b"").decode().strip('"')

    def _handle(self) -> Any:
        if (pid := os.getpid()) not in self._handles:
            self._handles[pid] = client_of(self._key).open_input_file(self._key)
        return self._handles[pid]

    def read_at(self, count: int, offset: int) -> bytes:
        """One request. Any thread may call this."""
        if offset < 0 or (count := min(count, self.size - offset)) <= 0:
            return b""
        with requesting(SCHEME + self._key):
            data = self._fetch(count, offset)
        if self._after_fetch is not None:
            self._after_fetch()
        if len(data) < count:
            raise S3Error(errno.EIO, "the answer was cut short", SCHEME + self._key)
        return data

    def _fetch(self, count: int, offset: int, retry: int = 0) -> bytes:
        try:
            return self._handle().read_at(count, offset)  # type: ignore[no-any-return]
        except OSError as error:
            # Where "slow down" is longer than the range that was asked for, Arrow does not try again.
            if "Failed to flush response stream" not in str(error) or retry >= retries():
                raise
        time.sleep(FIRST_PAUSE_SECONDS * 2**retry)
        return self._fetch(count, offset, retry + 1)

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self.size if size is None or size < 0 else min(start + size, self.size)
        if stop <= start:
            return b""
        is_in_order = 0 <= start - self._block_start <= len(self._block)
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


class Upload:
    """The object appears when this is closed. Arrow cannot call an upload off: it ends one that is dropped."""

    def __init__(self, key: str) -> None:
        self._uri = SCHEME + key
        self._unsent_bytes = 0
        with requesting(self._uri):
            self._stream = client_of(key).open_output_stream(key, compression=None)

    def write(self, data: Any) -> int:
        with requesting(self._uri):
            count: int = self._stream.write(data)
            self._unsent_bytes += count
            if self._unsent_bytes > MAX_UNSENT_BYTES:
                # Parts go up in the background, and would pile up behind a slow network.
                self._stream.flush()
                self._unsent_bytes = 0
        return count

    def close(self) -> None:
        with requesting(self._uri):
            self._stream.close()
