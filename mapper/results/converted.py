"""Files in the cache that are made from an input, once, and can be made again."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from ..fs.errors import writing_to
from ..fs.paths import fs_of
from .layout import CONVERTED_NAME, Layout
from .lock import exclusive

CONVERTED_FILES = ROWS_NAME, NOTES_NAME = "rows.arrows", "notes.json"


def converted_path(cache_dir: str | Path, key: Any) -> Path:
    return Path(
        cache_dir,
        CONVERTED_NAME,
        xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True).encode()),
        ROWS_NAME,
    )


def make_once(path: Path, write: Callable[[BinaryIO], None]) -> Path:
    """A second process that wants the same file waits for the first."""
    if not path.exists():
        with writing_to(path.parent), exclusive(Layout(path.parent), lambda: None):
            if not path.exists():
                with fs_of(path).replacing(path, durable=True) as file:
                    write(file)
    return path
