"""The part of `pathlib.Path` that this package uses, for S3."""

from __future__ import annotations

import contextlib
import errno
import fnmatch
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .s3_client import requesting
from .s3_files import SCHEME, RangedFile, client_of


class ObjectStat(NamedTuple):
    st_size: int
    st_mtime_ns: int
    is_folder: bool


@dataclass(frozen=True, order=True)
class S3Path:
    """Not path-like, so that `os` and `open` refuse it. A folder is a prefix that some key has."""

    key: str
    """Starts with the bucket."""
    listed: ObjectStat | None = field(default=None, compare=False)
    """What the listing that gave this path said of it, which saves a request."""

    def __str__(self) -> str:
        return SCHEME + self.key

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(f"{self.key}/{name}")

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(self.key.split("/"))

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> S3Path:
        return S3Path(posixpath.dirname(self.key) or self.key)

    @property
    def parents(self) -> list[S3Path]:
        return [S3Path("/".join(self.parts[:count])) for count in range(len(self.parts) - 1, 0, -1)]

    def _find(self) -> ObjectStat | None:
        with requesting(str(self)):
            return self.listed or _stat_of(client_of(self.key).get_file_info(self.key))

    def stat(self) -> ObjectStat:
        if (found := self._find()) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such object", str(self))
        return found

    def exists(self) -> bool:
        return self._find() is not None

    def is_dir(self) -> bool:
        return (found := self._find()) is not None and found.is_folder

    def _list(self, *, recursive: bool) -> list[S3Path]:
        from pyarrow.fs import FileSelector

        with requesting(str(self)):
            selector = FileSelector(self.key, allow_not_found=True, recursive=recursive)
            return [S3Path(one.path, _stat_of(one)) for one in client_of(self.key).get_file_info(selector)]

    def iterdir(self) -> Iterator[S3Path]:
        """Empty for a folder that does not exist."""
        return iter(self._list(recursive=False))

    def glob(self, pattern: str) -> Iterator[S3Path]:
        wanted, depth = pattern.split("/"), len(self.parts)
        found = self._list(recursive=len(wanted) > 1 or pattern == "**")
        return (path for path in found if _matches(path.parts[depth:], wanted))

    def read_bytes(self) -> bytes:
        return RangedFile(self.key).read()

    def unlink(self, missing_ok: bool = False) -> None:
        ignored = (FileNotFoundError,) if missing_ok else ()
        with contextlib.suppress(*ignored), requesting(str(self)):
            client_of(self.key).delete_file(self.key)

    def remove_tree(self) -> None:
        with contextlib.suppress(FileNotFoundError), requesting(str(self)):
            client_of(self.key).delete_dir(self.key)

    def rmdir(self) -> None:
        """Arrow leaves an empty object in place of a folder whose last file it deletes."""
        if not self._list(recursive=False):
            self.remove_tree()

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder is there once something is in it."""


def _stat_of(info: Any) -> ObjectStat | None:
    if info.type.name == "NotFound":
        return None
    return ObjectStat(info.size or 0, info.mtime_ns or 0, not info.is_file)


def _matches(names: Sequence[str], pattern: Sequence[str]) -> bool:
    """As `glob.glob` would: a wildcard passes over names that start with a dot."""
    if not names or not pattern:
        return not names and not pattern
    is_hidden = names[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        goes_deeper = not is_hidden and (len(names) == len(pattern) == 1 or _matches(names[1:], pattern))
        return goes_deeper or _matches(names, pattern[1:])
    return not is_hidden and fnmatch.fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])
