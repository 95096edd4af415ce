"""Arrow arrays from Python values of one simple type, none of them None."""

import datetime
import decimal
import struct
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from .buffers import TooLarge, from_bytes, from_numbers
from .kinds import MAX_SMALL_OFFSET
from .resolve import decimal_type

MAX_DECIMAL_DIGITS = 76


def packed(code: str, values: Sequence[Any]) -> pa.Array:
    # Twice as fast as NumPy's or Arrow's own conversion of a list.
    return from_numbers(np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code))


def lengths_of(values: Sequence[Any]) -> Any:
    return np.fromiter(map(len, values), np.int64, len(values))


def needs_large_offsets(total: int, may_be_large: bool) -> bool:
    if total > MAX_SMALL_OFFSET and not may_be_large:
        raise TooLarge
    return total > MAX_SMALL_OFFSET


def strings(values: Sequence[str], may_be_large: bool) -> pa.Array:
    lengths = lengths_of(values)
    needs_large_offsets(int(lengths.sum()), may_be_large)
    try:
        if all(map(str.isascii, values)):
            data = "".join(values).encode()
        else:
            encoded = list(map(str.encode, values))
            lengths, data = lengths_of(encoded), b"".join(encoded)
    except UnicodeEncodeError as error:
        found = error.object[error.start]
        raise ValueError(f"the text has a lone surrogate ({found!a}); replace it, or return bytes") from None
    is_large = needs_large_offsets(len(data), may_be_large)
    return from_bytes(pa.large_string() if is_large else pa.string(), lengths, data)


def binaries(values: Sequence[bytes], may_be_large: bool) -> pa.Array:
    lengths = lengths_of(values)
    is_large = needs_large_offsets(int(lengths.sum()), may_be_large)
    return from_bytes(pa.large_binary() if is_large else pa.binary(), lengths, b"".join(values))


def decimals(values: Sequence[decimal.Decimal]) -> pa.Array:
    whole_digits, scale = 1, 0
    for value in values:
        _, digits, exponent = value.as_tuple()
        if not isinstance(exponent, int):
            raise ValueError(f"Arrow has no decimal for {value}; return None or a float")
        whole_digits, scale = max(whole_digits, len(digits) + exponent), max(scale, -exponent)
    if whole_digits + scale > MAX_DECIMAL_DIGITS:
        raise ValueError(f"the numbers need more than {MAX_DECIMAL_DIGITS} digits; return them as strings")
    return pa.array(values, decimal_type(whole_digits + scale, scale))


def clock_of(value: datetime.datetime | datetime.timedelta) -> tuple[str, Any]:
    """What datetimes, or durations, must share to be converted together. pandas' may have nanoseconds."""
    has_nanoseconds = getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0)
    zone = getattr(value, "tzinfo", None)
    return "ns" if has_nanoseconds else "us", None if zone is None else str(zone)


def datetimes(values: Sequence[datetime.datetime]) -> pa.Array:
    unit, zone = clock_of(values[0])
    if zone is not None:
        try:
            zone = pa.scalar(values[0]).type.tz
            pa.scalar(0, pa.timestamp("s", zone)).as_py()
        except (pa.ArrowException, ValueError, KeyError):
            zone = "UTC"  # A zone that Arrow cannot name: the instant is what counts.
    return pa.array(values, pa.timestamp(unit, zone))


def durations(values: Sequence[datetime.timedelta]) -> pa.Array:
    return pa.array(values, pa.duration(clock_of(values[0])[0]))


def times(values: Sequence[datetime.time]) -> pa.Array:
    if any(value.tzinfo is not None for value in values):
        raise ValueError("Arrow keeps no zone with a time of day; return a datetime or a string")
    return pa.array(values, pa.time64("us"))


def uuids(values: Sequence[uuid.UUID]) -> pa.Array:
    return pa.uuid().wrap_array(pa.array([value.bytes for value in values], pa.binary(16)))


Builder = Callable[[Sequence[Any]], pa.Array]
