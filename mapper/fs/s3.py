"""S3, through Arrow's client."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from typing import IO, Any, cast

from ..errors import MapperError
from .interface import AnyPath, Location, Stamp
from .object_path import ObjectPath, ObjectStat
from .ranged import RangedFile
from .s3_client import client, requesting, retries
from .store import ObjectStore, key_of

SCHEME = "s3://"
FIRST_PAUSE_SECONDS = 0.025
MAX_UNSENT_BYTES = 32 << 20
_BUCKET = re.compile(r"[\w.-]+")


def _client_of(key: str) -> Any:
    """A key here starts with its bucket, as Arrow has it."""
    return client(key.partition("/")[0])


def _stat_of(info: Any) -> ObjectStat:
    # Arrow's listings have no ETag. Some servers list milliseconds, and none answers with them.
    return ObjectStat(info.size or 0, time_ns := info.mtime_ns or 0, not info.is_file, str(time_ns // 10**9))


class _Object:
    """Open for reading. It survives a fork."""

    def __init__(self, key: str) -> None:
        self._key = key
        self._handles: dict[int, Any] = {}
        with requesting(SCHEME + key):
            self.size: int = self._handle().size()
            self.etag: str = self._handle().metadata().get("ETag", b"").decode().strip('"')

    def _handle(self) -> Any:
        if (pid := os.getpid()) not in self._handles:
            self._handles[pid] = _client_of(self._key).open_input_file(self._key)
        return self._handles[pid]

    def fetch(self, count: int, offset: int) -> bytes:
        with requesting(SCHEME + self._key):
            return self._fetch(count, offset)

    def _fetch(self, count: int, offset: int, retry: int = 0) -> bytes:
        try:
            return self._handle().read_at(count, offset)  # type: ignore[no-any-return]
        except OSError as error:
            # Where "slow down" is longer than the range that was asked for, Arrow does not try again.
            if "Failed to flush response stream" not in str(error) or retry >= retries():
                raise
        time.sleep(FIRST_PAUSE_SECONDS * 2**retry)
        return self._fetch(count, offset, retry + 1)


class _Upload:
    """The object appears when this is closed. Arrow cannot call an upload off: it ends one that is dropped."""

    def __init__(self, key: str) -> None:
        self._uri = SCHEME + key
        self._unsent_bytes = 0
        with requesting(self._uri):
            self._stream = _client_of(key).open_output_stream(key, compression=None)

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


class S3(ObjectStore):
    def parse(self, key: str, refusal: type[MapperError]) -> ObjectPath:
        if not _BUCKET.fullmatch(key.partition("/")[0]):
            raise refusal(
                "an S3 URI must read s3://bucket/key, with a plain bucket name. "
                "Credentials, region and endpoint go in the AWS_* variables."
            )
        return super().parse(key, refusal)

    def find(self, key: str) -> ObjectStat | None:
        with requesting(SCHEME + key):
            info = _client_of(key).get_file_info(key)
        return None if info.type.name == "NotFound" else _stat_of(info)

    def entries(self, key: str, *, recursive: bool) -> list[tuple[str, ObjectStat]]:
        from pyarrow.fs import FileSelector

        with requesting(SCHEME + key):
            selector = FileSelector(key, allow_not_found=True, recursive=recursive)
            return [(one.path, _stat_of(one)) for one in _client_of(key).get_file_info(selector)]

    def stamp(self, path: str) -> Stamp:
        found = _Object(key_of(path))
        return self._stamp(path, found.size, found.etag)

    def open(self, path: Location, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
        found = _Object(key_of(path))
        return cast(IO[bytes], RangedFile(str(path), found.size, found.fetch, after_fetch))

    def create(self, path: AnyPath) -> Any:
        return _Upload(key_of(path))

    def copy(self, source: AnyPath, target: AnyPath, *, durable: bool) -> None:
        source.stat()  # A copy does not tell a missing object from other failures.
        with requesting(str(source)):
            _client_of(key_of(target)).copy_file(key_of(source), key_of(target))

    def delete(self, key: str) -> None:
        with requesting(SCHEME + key):
            _client_of(key).delete_file(key)

    def remove_folder(self, path: AnyPath) -> None:
        with contextlib.suppress(FileNotFoundError), requesting(str(path)):
            _client_of(key_of(path)).delete_dir(key_of(path))
