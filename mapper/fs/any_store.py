"""Whatever fsspec has a package for: `gs://`, `az://` and the rest."""

import contextlib
import errno
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, Any, cast

from ..errors import MapperError
from ..extras import needed
from .errors import StorageError
from .interface import AnyPath, Location, Walked
from .object_path import ObjectPath, ObjectStat, no_such_object
from .ranged import RangedFile
from .store import ObjectStore, key_of

UPLOAD_BYTES = 16 << 20
_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs", "abfs": "adlfs", "abfss": "adlfs"}
_TAGS = ("md5Hash", "crc32c", "etag", "ETag", "Last-Modified", "last_modified", "mtime", "modify", "created")
"""What stores call the thing that changes with an object. Hashes first: the same bytes are the same input."""


@contextlib.contextmanager
def requesting(address: str) -> Iterator[None]:
    """Each client has errors of its own."""
    try:
        yield
    except FileNotFoundError:
        raise no_such_object(address) from None
    except (MapperError, MemoryError, StorageError):
        raise
    except Exception as error:
        code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        raise StorageError(code, f"{type(error).__name__}: {error}".strip().rstrip(".:"), address) from None


def stat_of(info: dict[str, Any]) -> ObjectStat:
    tag = next(filter(None, map(info.get, _TAGS)), "")
    return ObjectStat(info.get("size") or 0, 0, info["type"] == "directory", str(tag).strip('"'))


class _Upload:
    def __init__(self, address: str, file: Any) -> None:
        self._address, self._file = address, file

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        with requesting(self._address):
            for start in range(0, len(view), UPLOAD_BYTES):  # The client copies what it is given.
                self._file.write(bytes(view[start : start + UPLOAD_BYTES]))
        return len(view)

    def close(self) -> None:
        with requesting(self._address):
            self._file.close()


class AnyStore(ObjectStore):
    def __init__(self, scheme: str) -> None:
        super().__init__(scheme)
        self.is_shared = scheme != "memory"

    def parse(self, key: str, refusal: type[MapperError]) -> ObjectPath:
        if "::" in key.rpartition("]")[2]:
            raise refusal("a chain of addresses, with '::', cannot be read. Give one, or unpack the archive.")
        if package := _PACKAGES.get(self.scheme):
            needed(package, f"{self.scheme}://")
        try:
            needed("fsspec", f"{self.scheme}://").get_filesystem_class(self.scheme)
        except ValueError:
            raise refusal(
                f"no store is known as {self.scheme}://. Check it, or install its package."
            ) from None
        except ImportError as error:
            raise refusal(f"{self.scheme}:// cannot be used: {error}") from None
        return super().parse(key, refusal)

    @contextlib.contextmanager
    def client(self, key: str) -> Iterator[tuple[Any, str]]:
        """With the object's name there. fsspec keeps one client for each process."""
        fsspec = needed("fsspec", f"{self.scheme}://")
        with requesting(self.address(key)):
            yield fsspec.core.url_to_fs(self.address(key), use_listings_cache=False)

    def find(self, key: str) -> ObjectStat | None:
        with contextlib.suppress(FileNotFoundError), self.client(key) as (fs, name):
            return stat_of(fs.info(name))
        return None

    def entries(self, key: str, *, recursive: bool) -> list[tuple[str, ObjectStat]]:
        found: dict[str, ObjectStat] = {}
        with contextlib.suppress(FileNotFoundError), self.client(key) as (fs, name):
            folder = posixpath.join(name.strip("/"), "")
            for info in fs.find(name, detail=True).values() if recursive else fs.ls(name, detail=True):
                inner = info["name"].strip("/")
                if inner.startswith(folder) and (inner := inner.removeprefix(folder)):
                    # A name that ends in a slash is a console's stand-in for a folder.
                    stat = stat_of(info)
                    found[inner] = stat._replace(is_folder=stat.is_folder or info["name"].endswith("/"))
                    while (inner := posixpath.dirname(inner)) and inner not in found:
                        found[inner] = ObjectStat(0, 0, True)
        return [(f"{key}/{inner}", stat) for inner, stat in found.items()]

    def walk(self, folder: AnyPath, enters: Callable[[str], bool]) -> Walked:
        """Some stores describe an object in other words when they list it. Each must then be asked for."""
        found = super().walk(folder, enters)
        name, version = next(iter(found.items()), ("", None))
        return found if not name or self.version_of(f"{folder}/{name}") == version else dict.fromkeys(found)

    def open(self, path: Location, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
        def fetch(count: int, offset: int) -> bytes:
            with self.client(key_of(path)) as (fs, name):
                return bytes(fs.cat_file(name, start=offset, end=offset + count))

        size = self._stat(path).st_size
        return cast(IO[bytes], RangedFile(str(path), size, fetch, after_fetch))

    def create(self, path: AnyPath) -> Any:
        with self.client(key_of(path)) as (fs, name):
            try:
                return _Upload(str(path), fs.open(name, "wb"))
            except FileNotFoundError:  # This store has real folders.
                fs.makedirs(posixpath.dirname(name), exist_ok=True)
                return _Upload(str(path), fs.open(name, "wb"))

    def copy(self, source: AnyPath, target: AnyPath, *, durable: bool) -> None:
        """Not every store can do so itself."""
        with self.open(source) as file, self.replacing(target, durable=durable) as copy:
            while block := file.read(UPLOAD_BYTES):
                copy.write(block)

    def delete(self, key: str) -> None:
        with self.client(key) as (fs, name):
            fs.rm_file(name)

    def remove_folder(self, path: AnyPath) -> None:
        """By name, since fsspec's own `rm` would take brackets for a pattern."""
        for key, stat in self.entries(key_of(path), recursive=True):
            if not stat.is_folder:
                ObjectPath(self.scheme, key).unlink(missing_ok=True)
        if key_of(path).strip("/").count("/") and self.find(key_of(path)):  # Never a bucket.
            with contextlib.suppress(OSError), self.client(key_of(path)) as (fs, name):
                fs.rmdir(name)
