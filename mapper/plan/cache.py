"""Where a job without `output=` lives, and which other jobs in the cache are akin to it."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import CorruptDataError
from ..results import journal
from ..results.documents import Job, StoredJob, manifest_in, read_document
from ..results.layout import RESULTS_NAME, Layout
from ..sources.restore import files_end_to_end, results_in
from .fingerprint import can_adopt
from .function import FIRST_SCHEME
from .request import Request

MAX_RELATIVES = 20
MAX_SEARCHED_FOR_NAME = 50
_HEAD_BYTES = 1024


def _name_of(job: Job) -> str:
    return f"{job.recipe[:16]}-{job.input.digest[:16]}"


def _latest(cache_dir: Path, prefix: str) -> list[Layout]:
    """Newest first."""
    changed_at = {}
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(cache_dir / RESULTS_NAME)):
            with contextlib.suppress(OSError):
                if entry.name.startswith(prefix):
                    changed_at[entry.path] = entry.stat().st_mtime_ns
    return [Layout(Path(path)) for path in sorted(changed_at, key=changed_at.__getitem__, reverse=True)]


def folder_for(request: Request, cache_dir: Path) -> Path:
    """Jobs that differ only in `schema=`, or in what they have read, share a name and are numbered after it.

    So is a folder that `if_changed="keep"` has given to another function, and that of a trial.
    """
    name = _name_of(request.job)
    layouts = _latest(cache_dir, name)
    if not layouts and request.plan.cache and (cache_dir / RESULTS_NAME).is_dir():
        layouts = _latest(cache_dir, _name_of(request.job_under(FIRST_SCHEME)))
    unfinished, adoptable, taken = [], [], set()
    for layout in layouts:
        taken.add(layout.root.name)
        try:
            # In this order, a job that is being published meanwhile is seen as one or the other.
            pending, finished = read_document(StoredJob, layout.job), manifest_in(layout)
        except CorruptDataError:
            continue
        if (pending or finished) and bool(pending and pending.is_trial) != request.plan.is_trial:
            continue
        if pending and request.is_same_as(pending.job):
            unfinished.append((layout, pending.job))
        elif pending and not finished and can_adopt(pending.job, request.job_like(pending.job)):
            adoptable.append((layout, pending.job))
        elif not pending and finished and request.is_same_as(finished.job):
            if not request.freshness.of(layout, finished.job, finished.computed).stale:
                return Path(str(layout.root))
        elif not pending and not finished:
            taken.remove(layout.root.name)
    for layout, job in (*unfinished, *adoptable):
        if not request.freshness.of(layout, job, [one.segment for one in journal.read(layout.journal)]).stale:
            return Path(str(layout.root))
    names = (f"{name}-{number}" if number else name for number in itertools.count())
    return cache_dir / RESULTS_NAME / next(one for one in names if one not in taken)


def relatives_of(request: Request, cache_dir: Path, own: Layout) -> list[Layout]:
    """The latest jobs of the same function and options, whose input may have had some of the same rows."""

    def like(job: Job) -> list[Layout]:
        may_share_rows = files_end_to_end(job.input.source) or results_in(job.input.source)
        prefix = job.recipe[:16] if may_share_rows else _name_of(job)
        return [layout for layout in _latest(cache_dir, prefix) if layout.root != own.root][:MAX_RELATIVES]

    found = like(request.job) or like(request.job_under(FIRST_SCHEME))
    return [layout for layout in found if request.plan.reuse or not is_trial(layout)]


def trials_of(request: Request, cache_dir: Path) -> list[Layout]:
    return list(filter(is_trial, _latest(cache_dir, _name_of(request.job)))) if request.plan.reuse else []


def is_trial(layout: Layout) -> bool:
    with contextlib.suppress(CorruptDataError):
        return bool((stored := read_document(StoredJob, layout.job)) and stored.is_trial)
    return False


def namesakes_of(job: Job, cache_dir: Path) -> Iterator[Layout]:
    """The latest jobs of a function of this name. A manifest may be large, and has the name at its start."""
    wanted = json.dumps({"job": {"name": job.name}})[1:-2].encode()
    for layout in (*_latest(cache_dir, _name_of(job)), *_latest(cache_dir, "")[:MAX_SEARCHED_FOR_NAME]):
        for path in (layout.manifest, layout.job):
            with contextlib.suppress(OSError), layout.fs.open(path) as file:
                if wanted in file.read(_HEAD_BYTES):
                    yield layout
                    break
