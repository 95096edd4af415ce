"""From what users write to a path, and from a path to its file system."""

import os
import re
from pathlib import Path

from ..errors import MapperError, OptionError
from .disk import Disk
from .interface import AnyPath, FileSystem, Location, Stamp
from .s3 import S3
from .s3_client import VARIABLES
from .s3_files import SCHEME
from .s3_path import S3Path

_DISK, _S3 = Disk(), S3()
# One slash too, since that is what `Path("s3://bucket")` makes of it.
_S3_PREFIX = re.compile(r"s3a?://?", re.IGNORECASE)
_BUCKET = re.compile(r"[\w.-]+")


def fs_of(path: Location) -> FileSystem:
    return _S3 if str(path).startswith(SCHEME) else _DISK


def parse_path(name: Location | os.PathLike[str], refusal: type[MapperError] = OptionError) -> AnyPath:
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
    return fs_of(path).absolute(path)


def real_name(path: Location) -> str:
    return fs_of(path).real_name(path)


def stamp_of(path: Location) -> Stamp:
    return fs_of(path).stamp(str(path))


def for_user(path: AnyPath) -> Path | str:
    return path if isinstance(path, Path) else str(path)


def access_variables() -> dict[str, str]:
    """What another machine needs of this environment to reach the same stores. It holds secrets."""
    return {name: os.environ[name] for name in VARIABLES if name in os.environ}
