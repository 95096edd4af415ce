"""List and remove what the cache holds. Only names that this package makes are ever touched."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import CorruptDataError, InputError
from .files import writing_to
from .folder import Folder
from .layout import RESULTS_NAME, Layout
from .lock import InUse, exclusive, give_up, is_held
from .status import status_of

SAFE_TO_REMOVE = ("finished", "damaged", "empty")
_RESULT_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}(-\d+)?")


@dataclass(frozen=True)
class Entry:
    path: str
    name: str
    state: str
    size: int


def entries(cache_dir: Path) -> list[Entry]:
    folders = (path for path in (cache_dir / RESULTS_NAME).glob("*") if _RESULT_NAME.fullmatch(path.name))
    return [_entry(folder) for folder in sorted(folders) if folder.is_dir() and not folder.is_symlink()]


def _entry(folder: Path) -> Entry:
    name = ""
    try:
        status = status_of(folder)
        name, state = status.name, str(status.state)
    except CorruptDataError:
        state = "unreadable"
    except InputError:
        state = "running" if is_held(Layout(folder)) else "empty"
    size = 0
    for parent, _, names in os.walk(folder):
        for file_name in names:
            with contextlib.suppress(FileNotFoundError):
                size += os.lstat(os.path.join(parent, file_name)).st_size
    return Entry(str(folder), name, state, size)


def remove(entry: Entry) -> None:
    """Does nothing to a job that is running."""
    layout = Layout(Path(entry.path))
    with writing_to(layout.root), contextlib.suppress(InUse):
        with exclusive(layout, give_up):
            Folder(layout, durable=False).drop_everything()
        with contextlib.suppress(OSError):
            layout.root.rmdir()
