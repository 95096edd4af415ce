"""Where a job without `output=` lives."""

import contextlib
import itertools
from pathlib import Path

from ..errors import CorruptDataError
from ..fs.interface import AnyPath
from ..results.documents import Job, Manifest, StoredJob, read_document
from ..results.layout import RESULTS_NAME, Layout
from .fingerprint import can_adopt

MAX_RELATIVES = 20


def folder_for(job: Job, cache_dir: Path) -> AnyPath:
    """Jobs that differ only in `schema=` share a name, and are told apart by a number after it.

    So is a folder that `if_changed="keep"` has given to another function.
    """
    name = f"{job.recipe[:16]}-{job.input.digest[:16]}"
    adoptable: list[AnyPath] = []
    vacant: list[AnyPath] = []
    for number in itertools.count():
        layout = Layout(cache_dir / RESULTS_NAME / (f"{name}-{number}" if number else name))
        try:
            # In this order, a job that is being published meanwhile is seen as one or the other.
            pending, finished = read_document(StoredJob, layout.job), read_document(Manifest, layout.manifest)
        except CorruptDataError:
            if not layout.root.is_dir():
                return layout.root  # The cache itself is at fault, and writing to it will say how.
            continue
        holder = pending or finished
        if holder and holder.job.identity == job.identity:
            return layout.root
        if pending and not finished and can_adopt(pending.job, job):
            adoptable.append(layout.root)
        elif not holder:
            vacant.append(layout.root)
            if not layout.root.exists():
                break
    return [*adoptable, *vacant][0]


def relatives_of(job: Job, cache_dir: Path) -> list[Layout]:
    """The latest jobs of the same function and options, whose input may have had some of the same files."""
    changed_at = {}
    for folder in (
        (cache_dir / RESULTS_NAME).glob(f"{job.recipe[:16]}-*") if "files" in job.input.source else ()
    ):
        with contextlib.suppress(OSError):
            changed_at[folder] = folder.stat().st_mtime_ns
    return [Layout(folder) for folder in sorted(changed_at, key=changed_at.__getitem__)[-MAX_RELATIVES:]]
