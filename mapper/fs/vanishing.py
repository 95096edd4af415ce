"""Whoever is last to leave a shared folder removes it, perhaps just as another process comes in."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
# Not for ever: a file or a broken link in the way gives the same errors.
_TRIES = 50


def despite_removal(enter: Callable[[], T]) -> T:
    """`enter` makes a folder, and puts in it what keeps it from being removed."""
    for _ in range(_TRIES - 1):
        # Even with `exist_ok`, `mkdir` raises the second if the folder goes before it has had a look.
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            return enter()
    return enter()
