"""From what users write to a path on a disk or in S3, and the few operations that differ between them."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar

from ..errors import MapperError, OptionError
from .s3_files import SCHEME, RangedFile, Upload
from .s3_path import S3Path

AnyPath = Path | S3Path
ReadAt = Callable[[int, int], bytes]
"""Takes a count, then an offset."""

PARALLEL_REQUESTS = 16
# One slash too, since that is what `Path("s3://bucket")` makes of it.
_S3_PREFIX = re.compile(r"s3a?://?", re.IGNORECASE)
_BUCKET = re.compile(r"[\w.-]+")

Item = TypeVar("Item")
Result = TypeVar("Result")


def is_remote(path: str | AnyPath) -> bool:
    return path.startswith(SCHEME) if isinstance(path, str) else isinstance(path, S3Path)


def parse_path(name: str | os.PathLike[str] | S3Path, refusal: type[MapperError] = OptionError) -> AnyPath:
    """A refusal never repeats a URL, which may hold a password."""
    if isinstance(name, S3Path):
        return name
    text = os.fsdecode(name)
    if prefix := _S3_PREFIX.match(text):
        bucket, *names = (key := text[prefix.end() :].rstrip("/")).split("/")
        if not _BUCKET.fullmatch(bucket):
            raise refusal(
                "an S3 URI must read s3://bucket/key, with a plain bucket name. "
                "Credentials, region and endpoint go in the AWS_* variables."
            )
        if not {"", ".", ".."}.isdisjoint(names):
            raise refusal(f"a key in s3://{bucket} has an empty part, '.' or '..'. Write it without.")
        return S3Path(key)
    if "://" in text:
        raise refusal(f"{text.partition('://')[0]}:// is a URL that cannot be used. Give a path, or s3://.")
    if not text or "\0" in text:
        raise refusal(f"{text!r} is not the path of a file or folder.")
    return Path(os.path.expanduser(text))


def absolute(path: AnyPath) -> AnyPath:
    return S3Path(path.key) if isinstance(path, S3Path) else Path(os.path.abspath(path))


def real_name(path: str | AnyPath) -> str:
    """The same for every spelling of one file."""
    return str(path) if is_remote(path) else os.path.realpath(str(path))


def for_user(path: AnyPath) -> Path | str:
    return str(path) if isinstance(path, S3Path) else path


def open_to_read(path: str | AnyPath, after_fetch: Callable[[], None] | None = None) -> IO[bytes]:
    if not is_remote(path):
        return open(str(path), "rb")
    return io.BufferedReader(RangedFile(str(path).removeprefix(SCHEME), after_fetch))


def open_new(path: AnyPath) -> Any:
    return Upload(path.key) if isinstance(path, S3Path) else path.open("xb")


@contextlib.contextmanager
def by_offset(path: str) -> Iterator[tuple[ReadAt, int]]:
    """Gives a way to read any range, and the file's size."""
    if is_remote(path):
        remote = RangedFile(path.removeprefix(SCHEME))
        yield remote.read_at, remote.size
    else:
        with open(path, "rb", buffering=0) as file:
            fd = file.fileno()
            yield (lambda count, offset: os.pread(fd, count, offset)), os.fstat(fd).st_size


def each(function: Callable[[Item], Result], items: Iterable[Item], *, remote: bool) -> list[Result]:
    """Requests to a store mostly wait, so they are made side by side."""
    items = list(items)
    if not remote or len(items) < 2:
        return list(map(function, items))
    threads = ThreadPoolExecutor(PARALLEL_REQUESTS, "mapper-s3")
    try:
        return list(threads.map(function, items))
    finally:
        threads.shutdown(cancel_futures=True)
