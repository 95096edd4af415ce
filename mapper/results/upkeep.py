"""List and remove what the cache holds. Only names that this package makes are ever touched."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import CorruptDataError, InputError
from ..fs.errors import writing_to
from .folder import Folder
from .layout import CONVERTED_NAME, RESULTS_NAME, InUse, Layout
from .status import status_of

SAFE_TO_REMOVE = ("finished", "damaged", "empty", "converted")
_CONVERTED_NAME = re.compile(r"[0-9a-f]{32}")
_RESULT_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}(-\d+)?")


@dataclass(frozen=True)
class Entry:
    path: str
    name: str
    state: str
    size: int


def entries(cache_dir: Path) -> list[Entry]:
    folders = [
        path
        for parent, pattern in ((RESULTS_NAME, _RESULT_NAME), (CONVERTED_NAME, _CONVERTED_NAME))
        for path in sorted((cache_dir / parent).glob("*"))
        if pattern.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]
    return list(map(_entry, folders))


def _entry(folder: Path) -> Entry:
    name = ""
    try:
        status = status_of(folder)
        name, state = status.name, str(status.state)
    except CorruptDataError:
        state = "unreadable"
    except InputError:
        idle_state = "converted" if folder.parent.name == CONVERTED_NAME else "empty"
        state = "running" if Layout(folder).is_locked() else idle_state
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
        with layout.locked():
            Folder(layout, durable=False).drop_everything()
        with contextlib.suppress(OSError):
            layout.root.rmdir()
