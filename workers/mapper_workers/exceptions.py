"""Carry an exception from a worker to the caller, whether or not it can be pickled."""

import contextlib
import io
import pickle
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_MESSAGE_CHARS = 2_000
MAX_TRACEBACK_CHARS = 20_000


class WorkerTraceback(Exception):
    """The traceback of an exception in a worker, as text. Chained as that exception's cause."""


class WorkerException(Exception):
    """Stands in for an exception whose class the caller cannot rebuild."""


def summarise(error: BaseException) -> str:
    """`ValueError: bad row`, short and safe to store."""
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    name = type(error).__name__
    return _shorten(f"{name}: {text}" if text else name, MAX_MESSAGE_CHARS)


def format_traceback(error: BaseException) -> str:
    return _shorten("".join(traceback.format_exception(error)), MAX_TRACEBACK_CHARS)


def _shorten(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class PackedError(NamedTuple):
    summary: str
    traceback: str
    pickles: tuple[bytes, ...] = ()
    """Ways to rebuild the exception, the most faithful first."""
    original: BaseException | None = None
    """The exception itself, where it never left the caller's process."""

    def unpack(self, shipped_classes: Sequence[type]) -> BaseException:
        if self.original is not None:
            return self.original
        error = self._rebuild(shipped_classes)
        error.__cause__ = WorkerTraceback("\n" + self.traceback.rstrip())
        return error

    def _rebuild(self, shipped_classes: Sequence[type]) -> BaseException:
        for data in self.pickles:
            with contextlib.suppress(Exception):
                error = loads_from_worker(data, shipped_classes)
                # A constructor that formats its arguments would garble the message on a second run.
                if isinstance(error, BaseException) and summarise(error) == self.summary:
                    return error
        return WorkerException(self.summary)


def keep_error(error: BaseException) -> PackedError:
    return PackedError(summarise(error), format_traceback(error), original=error)


def pack_error(error: BaseException, shipped_classes: Sequence[type]) -> PackedError:
    summary = summarise(error)
    kind = type(error)
    candidates = [
        error,
        _WithoutInit(kind, error.args, vars(error)),
        _WithoutInit(kind, error.args, {}),
        _WithoutInit(kind, (summary.partition(": ")[2],), {}),
    ]
    pickles = []
    for candidate in candidates:
        with contextlib.suppress(Exception):
            pickles.append(dumps_for_caller(candidate, shipped_classes))
    return PackedError(summary, format_traceback(error), tuple(pickles))


def dumps_for_caller(value: object, shipped_classes: Sequence[type]) -> bytes:
    """Pickle so that a class which came by value goes back as the caller's own class, not as a copy."""
    numbers = {id(cls): number for number, cls in enumerate(shipped_classes)}

    class Pickler(pickle.Pickler):
        def persistent_id(self, obj: Any) -> int | None:
            return numbers.get(id(obj))

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()


def loads_from_worker(data: bytes, shipped_classes: Sequence[type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> type:
            return shipped_classes[number]

    return Unpickler(io.BytesIO(data)).load()


@dataclass
class _WithoutInit:
    kind: type[BaseException]
    args: tuple[Any, ...]
    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_exception, (self.kind, self.args, self.attributes)


def _new_exception(
    kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error
