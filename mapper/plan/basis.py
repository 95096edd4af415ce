"""Note what a job rests on as a whole, as it begins."""

import os
import time

from ..compute.plan import Plan
from ..fs.marks import marks_of
from ..fs.paths import fs_of
from ..results import reads
from ..results.documents import Basis, StoredJob
from ..results.folder import Folder
from ..results.needs import cache_entry_of, folders_in
from ..results.reads import MAX_CHARS_IN_JOB, Reads
from ..sources.restore import input_files
from .named_files import dependencies, located, named_in, strings_in
from .request import Request

HASHED_INPUT_BYTES = 128 << 20
HASHED_NAMED_BYTES = 1 << 30


def _recorded(paths: list[str], budget_bytes: int, folder: Folder, working_folder: str) -> tuple[str, ...]:
    names = {located(path, working_folder): path for path in paths}
    marks = [mark._replace(path=names[mark.path]) for mark in marks_of(list(names), budget_bytes)]
    return reads.store(Reads.of(marks, [], working_folder), folder.layout, folder.durable, MAX_CHARS_IN_JOB)


def basis_of(request: Request, folder: Folder) -> Basis:
    texts, source, here = request.function.texts, request.source, os.getcwd()
    named = dependencies(request.plan.dependencies, folder.layout, here, must_match=True)
    # An object in a store has a tag of its contents, which is part of the job's identity.
    inputs = [path for path in input_files(request.job.input.source) if fs_of(path).can_map]
    # A captured dataset holds the paths of its files.
    paths = [*source.window(0, source.rows).paths(), *strings_in([*texts.captured, *texts.in_libraries])]
    return Basis(
        started_ns=time.time_ns(),
        is_afresh=not (request.plan.cache or request.plan.is_trial),
        kin=request.kin,
        named=_recorded([*named, *named_in(texts)], HASHED_NAMED_BYTES, folder, here),
        inputs=_recorded(inputs, HASHED_INPUT_BYTES, folder, here),
        needs=tuple(
            sorted({*filter(None, map(cache_entry_of, paths)), *folders_in(request.job.input.source)})
        ),
    )


def renewed(stored: StoredJob, plan: Plan, folder: Folder) -> StoredJob:
    """For a resume with no rows: the named files as they are now."""
    job, there = stored.job, stored.working_folder
    records = filter(None, (reads.load(reference, folder.layout) for reference in job.basis.named))
    paths = [path for record in records for path in record.columns[0]]
    paths += dependencies(plan.dependencies, folder.layout, there)
    if not paths:
        return stored
    basis = job.basis.model_copy(update={"named": _recorded(paths, HASHED_NAMED_BYTES, folder, there)})
    folder.describe(stored := stored.model_copy(update={"job": job.model_copy(update={"basis": basis})}))
    return stored
