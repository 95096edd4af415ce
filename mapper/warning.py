"""Warn at the user's own line, however deep in this package, and on whichever thread, the cause was found."""

import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_NOT_THE_USERS = {"mapper", "mapper_workers", "concurrent", "contextlib", "functools", "threading"}
_thread = threading.local()


def _users_line() -> tuple[str, int, dict[str, Any]]:
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    if frame is None:
        return getattr(_thread, "started_at", (__file__, 1, globals()))
    return frame.f_code.co_filename, frame.f_lineno, frame.f_globals


def warn(message: str) -> None:
    file, line, namespace = _users_line()
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, UserWarning, file, line, namespace.get("__name__", file), registry)


def warning_here(work: Callable[P, T]) -> Callable[P, T]:
    """`work`, for another thread, which has no line of the user's on its stack."""
    line = _users_line()

    def run(*arguments: P.args, **options: P.kwargs) -> T:
        _thread.started_at = line
        return work(*arguments, **options)

    return run
