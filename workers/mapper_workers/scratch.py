"""A temporary file for workers to read, which not even a kill leaves behind."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO


@contextlib.contextmanager
def private_file(write: Callable[[IO[bytes]], object]) -> Iterator[str]:
    """Gives its path. On Linux it has no name of its own, and is reached through this process."""
    is_nameless = sys.platform == "linux"
    with tempfile.TemporaryFile() if is_nameless else tempfile.NamedTemporaryFile() as file:
        write(file)
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if is_nameless else file.name
