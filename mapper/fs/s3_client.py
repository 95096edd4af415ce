"""The S3 client of this process, set up from the standard AWS variables, and its errors."""

import contextlib
import errno
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from ..errors import OptionError
from .errors import StorageError
from .object_path import no_such_object

_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")

DEFAULT_ATTEMPTS = 10
"""The pauses double from 50 ms, so a request outlasts about 12 s of throttling."""
CONNECT_SECONDS = 10
SILENCE_SECONDS = 60
_DENIALS = ("ACCESS_DENIED", "INVALID_ACCESS_KEY_ID", "SIGNATURE_DOES_NOT_MATCH", "HTTP status 403")

_lock = threading.Lock()


class S3Error(StorageError):
    advice = "Check the bucket, the network and the AWS_* variables (credentials, region, endpoint)"


def retries() -> int:
    attempts = os.environ.get("AWS_MAX_ATTEMPTS") or str(DEFAULT_ATTEMPTS)
    if not attempts.isdecimal() or not int(attempts):
        raise OptionError(f"AWS_MAX_ATTEMPTS={attempts!r} is not valid: it should be a number from 1.")
    return int(attempts) - 1


def client(bucket: str) -> Any:
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
    with _lock:
        return _client(bucket, settings, os.getpid())


@functools.cache  # For ever: a fork that dropped its parent's client would close the parent's connections.
def _client(bucket: str, variables: tuple[tuple[str, str], ...], _pid: int) -> Any:
    from pyarrow import fs

    settings = dict(variables)
    endpoint = settings.get("AWS_ENDPOINT_URL_S3") or settings.get("AWS_ENDPOINT_URL")
    region = settings.get("AWS_REGION") or settings.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        # Arrow does not read the endpoint's variables, and would go to Amazon.
        endpoint_override=endpoint.rstrip("/") if endpoint else None,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsDefaultS3RetryStrategy(retries()),
        connect_timeout=CONNECT_SECONDS,
        request_timeout=SILENCE_SECONDS,
        allow_delayed_open=True,
    )


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)


@contextlib.contextmanager
def requesting(uri: str) -> Iterator[None]:
    """Raises `FileNotFoundError` only where the store has said so: what is missing is computed again."""
    import pyarrow as pa  # Not at the top: the check of a cluster's node needs paths, and no Arrow.

    try:
        yield
    except FileNotFoundError:
        raise no_such_object(uri) from None
    except (OSError, pa.ArrowException) as error:
        reason = str(error).strip().rstrip(".")
        for secret in filter(None, map(os.environ.get, _SECRETS)):
            reason = reason.replace(secret, "...")  # Some servers quote the request.
        code = errno.EACCES if any(denial in reason for denial in _DENIALS) else errno.EIO
        raise S3Error(errno.ENOENT if "NO_SUCH_BUCKET" in reason else code, reason, uri) from None
