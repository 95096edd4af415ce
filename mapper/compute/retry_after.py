"""How long an error asks to wait: a `Retry`, or an HTTP 429 or 503 with `Retry-After`."""

import contextlib
import datetime
import re
from collections.abc import Iterator
from typing import Any

from ..errors import Retry

_BUSY = (429, 503)


def wait_asked_by(error: BaseException, reads_http: bool) -> float | None:
    for one in _with_causes(error, set()):
        if isinstance(one, Retry):
            return one.after
        # urllib's and aiohttp's errors are the response. Those of requests and httpx hold it.
        for holder in ("itself", "response") if reads_http else ():
            with contextlib.suppress(Exception):  # Any object may be here, and any text in its header.
                return _seconds_in(one if holder == "itself" else getattr(one, holder))
    return None


def _with_causes(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Clients wrap their library's errors, and a task group gathers them."""
    if isinstance(error, BaseException) and id(error) not in seen:
        seen.add(id(error))
        yield error
        members = getattr(error, "exceptions", None)
        for inner in (error.__cause__, error.__context__, *(members if isinstance(members, tuple) else ())):
            yield from _with_causes(inner, seen)


def _seconds_in(response: Any) -> float:
    """Raises unless it is a response that asks for a wait."""
    if (getattr(response, "status_code", None) or response.status) not in _BUSY:
        raise ValueError
    headers = {name.lower(): value for name, value in response.headers.items()}
    if re.fullmatch(r"\d+(\.\d*)?", asked := headers["retry-after"].strip()):
        return float(asked)
    # By the server's own clock, where it gives that.
    now = _moment(headers["date"]) if "date" in headers else datetime.datetime.now(datetime.timezone.utc)
    return max((_moment(asked) - now).total_seconds(), 0.0)


def _moment(text: str) -> datetime.datetime:
    from email.utils import parsedate_to_datetime

    moment = parsedate_to_datetime(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=datetime.timezone.utc)
