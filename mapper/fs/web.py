"""Files on a web server. It has no folders, and may give no ranges and no tags."""

import contextlib
import errno
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from typing import IO, Any

import xxhash

from ..errors import MapperError
from ..extras import needed
from .any_store import AnyStore, stat_of
from .errors import StorageError
from .interface import Location
from .object_path import ObjectPath, ObjectStat
from .ranged import RangedFile
from .store import key_of

KEPT_DOWNLOADS = 4
_SECRET = re.compile(
    r"\A[^/]*@|[?&][^=&]*(sig|token|key|secret|password|credential|auth)[^=&]*=", re.IGNORECASE
)


class Web(AnyStore):
    can_write = can_list = False

    def parse(self, key: str, refusal: type[MapperError]) -> ObjectPath:
        needed("aiohttp", f"{self.scheme}://")
        if _SECRET.search(key):
            raise refusal(
                f"the {self.scheme}:// address holds a password, a token or a signature, which would be stored "
                "with every job. Download the file, or give headers in fsspec's configuration."
            )
        return ObjectPath(self.scheme, key)

    def _info(self, key: str) -> dict[str, Any]:
        with self.client(key) as (fs, name):
            try:
                return dict(fs.info(name))
            except FileNotFoundError as error:
                # fsspec says so of every failure.
                if getattr(cause := error.__cause__, "status", None) in (404, 410):
                    raise
                reason = f"HTTP {status}" if (status := getattr(cause, "status", None)) else repr(cause)
                raise StorageError(errno.EIO, reason, name) from None

    def find(self, key: str) -> ObjectStat | None:
        try:
            info = self._info(key)
        except FileNotFoundError:
            return None
        if (stat := stat_of(info)).tag and info["size"] is not None:
            return stat
        download = self._download(key, stat.tag) if stat.tag else self._fetched(key)
        hasher, size = xxhash.xxh3_128(), 0
        while block := os.pread(download.fileno(), 1 << 20, size):
            hasher.update(block)
            size += len(block)
        return ObjectStat(size, 0, False, hasher.hexdigest())

    def entries(self, key: str, *, recursive: bool) -> list[tuple[str, ObjectStat]]:
        return []

    def is_folder(self, path: Any) -> bool:
        return False

    def gives_ranges(self, path: Location) -> bool:
        return self._answers_in_part(key_of(path))

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def _answers_in_part(self, key: str) -> bool:
        """A server that does not sends the whole file, as if that were the answer."""
        with self.client(key) as (fs, name):
            headers = {**fs.kwargs.get("headers", {}), "Range": "bytes=0-0"}
            with contextlib.suppress(Exception), fs.open(name, block_size=0, size=1, headers=headers) as file:
                return bool(file.r.status == 206)
        return False

    def _fetched(self, key: str) -> IO[bytes]:
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        with self.client(key) as (fs, name), fs.open(name, block_size=0, size=1) as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        return copy

    @functools.lru_cache(maxsize=KEPT_DOWNLOADS)  # noqa: B019
    def _download(self, key: str, tag: str) -> IO[bytes]:
        return self._fetched(key)

    def open(self, path: Location, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
        if self.gives_ranges(path):
            return super().open(path, after_fetch)
        stat = self._stat(path)
        download = self._download(key_of(path), stat.tag)
        if after_fetch:
            after_fetch()

        def fetch(count: int, offset: int) -> bytes:
            return os.pread(download.fileno(), count, offset)

        return RangedFile(str(path), stat.st_size, fetch)  # type: ignore[return-value]
