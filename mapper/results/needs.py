"""The entries of the cache that a job needs in order to finish, which cleaning must leave."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import MapperError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, parse_path, real_name
from .documents import Job, Manifest, StoredJob, read_document
from .layout import CONVERTED_NAME, JOB_NAME, READERS_NAME, RESULTS_NAME, Layout
from .segments import digest_of

ENTRY_NAMES = {
    RESULTS_NAME: JOB_NAME,
    CONVERTED_NAME: re.compile(r"[0-9a-f]{32}"),
}
_IN_ENTRY = re.compile(
    "(/.*/(" + "|".join(f"{top}/{one.pattern}" for top, one in ENTRY_NAMES.items()) + "))(/|$)"
)


def cache_entry_of(path: str) -> str | None:
    return found[1] if (found := _IN_ENTRY.match(path)) else None


def note_use(path: str) -> None:
    """Cleaning goes by the time of an entry's folder."""
    if entry := cache_entry_of(path):
        with contextlib.suppress(OSError):
            os.utime(entry)


def folders_in(description: Any) -> Iterator[str]:
    """Of the results, and the cache's files, in an input's description."""
    if isinstance(description, list):
        yield from (folder for part in description for folder in folders_in(part))
    elif description["kind"] == "result":
        yield description["path"]
    else:
        yield from filter(None, (cache_entry_of(file["path"]) for file in description.get("files", ())))
        yield from folders_in(description.get("of", []))


def _notes_for(root: AnyPath, job: Job, cache_dir: Path) -> set[Path]:
    if cache_entry_of(str(root)) or not job.basis.needs:
        return set()
    # A result outside the cache may itself have been made from one inside.
    caches = {cache_dir, *(Path(one).parents[1] for one in job.basis.needs if cache_entry_of(one))}
    return {cache / READERS_NAME / digest_of(str(root)) for cache in caches if cache.exists()}


def announce(root: AnyPath, job: Job, cache_dir: Path) -> None:
    """Leave word in the cache of a job whose own folder is elsewhere."""
    for note in _notes_for(root, job, cache_dir):
        with contextlib.suppress(OSError):  # A cache that cannot be written is not cleaned by this user.
            note.parent.mkdir(exist_ok=True)
            with fs_of(note).replacing(note, durable=False) as file:
                file.write(os.fsencode(str(root)))


def withdraw(root: AnyPath, job: Job, cache_dir: Path) -> None:
    for note in _notes_for(root, job, cache_dir):
        with contextlib.suppress(OSError):
            note.unlink()


def readers_of(cache_dir: Path) -> Iterator[Layout]:
    """The unfinished jobs outside the cache that need some of it. Word of any other is removed."""
    for note in (cache_dir / READERS_NAME).glob("?" * 32):
        with contextlib.suppress(OSError, MapperError):
            layout = Layout(parse_path(os.fsdecode(note.read_bytes())))
            if layout.job.exists():
                yield layout
            else:
                note.unlink()


def needed_by(layouts: Iterable[Layout]) -> set[str]:
    """Real paths, back to the first step: an earlier one that ran again would be another input to the next."""
    needed: set[str] = set()
    pending = list(layouts)
    while pending:
        layout = pending.pop()
        with contextlib.suppress(OSError, MapperError):
            documents = read_document(StoredJob, layout.job), read_document(Manifest, layout.manifest)
            for job in (document.job for document in documents if document):
                folders = set(map(real_name, (*job.basis.needs, *folders_in(job.input.source)))) - needed
                needed |= folders
                pending += (Layout(parse_path(folder)) for folder in folders)
    return needed
