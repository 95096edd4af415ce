"""S3, where nothing can be renamed, appended to, locked or mapped."""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import IO, Any, BinaryIO, cast

from ..stored import stored
from .interface import SHARED, AnyPath, FileSystem, Location, ReadAt, Stamp
from .s3_client import requesting
from .s3_files import SCHEME, RangedFile, Upload, client_of
from .s3_path import S3Path


@stored
@dataclass(frozen=True)
class _ObjectStamp(Stamp):
    """Has no time: S3 keeps whole seconds only, and the same bytes uploaded again are the same input."""

    etag: str

    def _is_current(self) -> bool:
        return S3().stamp(self.path) == self


def _key(path: Location) -> str:
    return str(path).removeprefix(SCHEME)


class S3(FileSystem):
    stamp_type = _ObjectStamp

    def absolute(self, path: AnyPath) -> AnyPath:
        return S3Path(_key(path))  # Without what a listing said of it, which goes out of date.

    def stamp(self, path: str) -> Stamp:
        file = RangedFile(_key(path))
        return _ObjectStamp(path, file.size, 0, file.etag)

    def glob(self, folder: AnyPath, pattern: str) -> list[AnyPath]:
        return [*[folder] * (pattern == "**"), *folder.glob(pattern)]

    def open(self, path: Location, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
        return cast(IO[bytes], RangedFile(_key(path), after_fetch))

    def by_offset(self, path: str) -> AbstractContextManager[tuple[ReadAt, int]]:
        file = RangedFile(_key(path))
        return contextlib.nullcontext((file.read_at, file.size))

    def create(self, path: AnyPath) -> Any:
        return Upload(_key(path))

    @contextlib.contextmanager
    def replacing(
        self, path: AnyPath, *, durable: bool, mode: int = SHARED, scratch: AnyPath | None = None
    ) -> Iterator[BinaryIO]:
        """By way of a temporary file and one call of Arrow's, since an upload cannot be called off."""
        with tempfile.TemporaryFile() as file:
            yield file
            file.flush()
            size = os.fstat(file.fileno()).st_size
            with contextlib.closing(self.create(path)) as upload:
                upload.write(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) if size else b"")

    def copy(self, source: AnyPath, target: AnyPath, *, durable: bool) -> None:
        source.stat()  # A copy does not tell a missing object from other failures.
        with requesting(str(source)):
            client_of(_key(target)).copy_file(_key(source), _key(target))

    def remove_folder(self, path: AnyPath) -> None:
        S3Path(_key(path)).remove_tree()
