"""List and remove what the cache holds. Only names that this package makes are ever touched."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

from ..errors import CorruptDataError, InputError
from ..fs.errors import writing_to
from .folder import Folder
from .layout import CONVERTED_NAME, InUse, Layout
from .needs import ENTRY_NAMES, needed_by, readers_of
from .status import status_of

SAFE_TO_REMOVE = ("finished", "damaged", "empty", "converted")


@dataclass(frozen=True)
class Entry:
    path: str
    name: str
    state: str
    size: int


def entries(cache_dir: Path) -> list[Entry]:
    folders = [
        path
        for parent, pattern in ENTRY_NAMES.items()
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


def removable(found: list[Entry], cache_dir: Path, *, everything: bool) -> list[Entry]:
    """With `everything`, all but the running jobs and what those need. Otherwise unfinished ones count too."""
    idle = [one for one in found if one.state in SAFE_TO_REMOVE or (everything and one.state != "running")]
    readers = [
        one for one in readers_of(cache_dir) if not everything or one.is_locked() or not one.fs.can_lock
    ]
    needed = needed_by([*readers, *(Layout(Path(one.path)) for one in {*found} - {*idle})])
    # A running job may have unpacked an input since it began.
    is_busy = any(one.state == "running" for one in found) or any(one.is_locked() for one in readers)
    return [
        one
        for one in idle
        if os.path.realpath(one.path) not in needed and not (is_busy and one.state == "converted")
    ]


def remove(entry: Entry) -> None:
    """Does nothing to a job that is running."""
    layout = Layout(Path(entry.path))
    with writing_to(layout.root), contextlib.suppress(InUse):
        with layout.locked():
            Folder(layout, durable=False).drop_everything()
        with contextlib.suppress(OSError):
            layout.root.rmdir()
