"""Files in the cache that are made from an input, once, and can be made again."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from ..fs.errors import writing_to
from ..fs.paths import fs_of
from .layout import CONVERTED_NAME, Layout
from .segments import digest_of

ROWS_NAME, NOTES_NAME, STAND_IN_NAME, ORDER_NAME = (
    "rows.arrows",
    "notes.json",
    "stand-in.arrows",
    "order.indices",
)
CONVERTED_FILES = ROWS_NAME, NOTES_NAME, STAND_IN_NAME, ORDER_NAME
THEIR_CACHE_NAME = re.compile(r"cache-\w+\.arrow")
"""What `datasets` writes beside the first file of a dataset."""


def converted_path(cache_dir: str | Path, key: Any) -> Path:
    return Path(cache_dir, CONVERTED_NAME, digest_of(key), ROWS_NAME)


def make_once(path: Path, write: Callable[[BinaryIO], None]) -> Path:
    """A second process that wants the same file waits for the first."""
    if not path.exists():
        with writing_to(path.parent), Layout(path.parent).locked(lambda: None):
            if not path.exists():
                with fs_of(path).replacing(path, durable=True) as file:
                    write(file)
    return path
