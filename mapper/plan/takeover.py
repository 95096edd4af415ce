"""Decide what a call makes of what its output already holds: reuse it, go on with it, or refuse."""

import bisect
import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..compute.plan import Plan
from ..errors import CorruptDataError, OutputError, in_row_order
from ..fs.interface import AnyPath
from ..results import journal
from ..results.documents import ForeignDocument, Job, Manifest, StoredJob, read_document
from ..results.folder import Folder
from ..results.health import find_damage
from ..results.journal import Record
from ..results.layout import Layout
from ..sources.restore import input_files
from ..warning import warn
from .cache import namesake_of, relatives_of
from .fingerprint import can_adopt, differences
from .freshness import Findings, as_if_fresh
from .request import Request
from .salvage import differs_only_in_files, moved, still_valid


class AnotherJob(OutputError):
    pass


def finished_result(layout: Layout) -> Manifest | None:
    try:
        return read_document(Manifest, layout.manifest)
    except ForeignDocument as error:
        raise OutputError(f"{error} Choose a new or empty folder.") from None


class _Held(NamedTuple):
    """A job that a folder holds, finished or not."""

    layout: Layout
    job: Job
    listed_in: AnyPath
    records: list[Record]

    def inspected_for(self, request: Request) -> Findings:
        return request.freshness.of(self.layout, self.job, [record.segment for record in self.records])

    def differences_from(self, request: Request) -> str:
        found = differences(self.job, request.job_like(self.job))
        return "; ".join(found or self.inspected_for(request).changes)


class Takeover(NamedTuple):
    stored: StoredJob
    records: list[Record]
    reason: str = ""
    """Why rows that an earlier job computed must run again."""


def _finished_in(layout: Layout) -> _Held | None:
    manifest = finished_result(layout)
    return _Held(layout, manifest.job, layout.manifest, _records_of(manifest)) if manifest else None


def _pending_in(layout: Layout) -> _Held | None:
    stored = read_document(StoredJob, layout.job)
    return _Held(layout, stored.job, layout.journal, journal.read(layout.journal)) if stored else None


def _held_in(layout: Layout | None) -> list[_Held]:
    with contextlib.suppress(CorruptDataError, OutputError):
        return list(filter(None, (_pending_in(layout), _finished_in(layout)))) if layout else []
    return []


def stored_answer(layout: Layout, request: Request) -> Manifest | None:
    """The finished result, if it is this job's, still holds, and nothing is left to do. Needs no lock."""
    plan = request.plan
    if not plan.cache or layout.publication.exists():
        return None
    manifest = finished_result(layout)
    if manifest is None or not request.is_same_as(manifest.job):
        return None
    pending = read_document(StoredJob, layout.job)
    if (pending and request.is_same_as(pending.job)) or not plan.accepts_skipped(len(manifest.failures)):
        return None
    findings = request.freshness.of(layout, manifest.job, manifest.segments)
    if findings.stale or find_damage(layout, manifest.segments, layout.manifest):
        return None
    warn_of_doubts(findings)
    return manifest


def warn_of_doubts(findings: Findings) -> None:
    for path in findings.doubts[:1]:
        warn(
            f"{path} has been moved, copied or rewritten since stored rows were computed from it. It is too large to "
            "have been hashed whole, but its size and samples of it are the same, so those rows are used. "
            "If its contents have changed, pass cache=False."
        )


def take_over(folder: Folder, stored: StoredJob, request: Request, cache_dir: Path) -> Takeover:
    """Make the folder hold this job in progress."""
    layout, plan = folder.layout, request.plan
    finished, pending = _finished_in(layout), _pending_in(layout)

    is_pending = pending is not None and request.is_same_as(pending.job)
    if pending and plan.cache and can_adopt(pending.job, request.job_like(pending.job)):
        return _go_on(folder, pending, _continuing(pending.job, stored, request), request)
    # A job that has committed nothing has nothing to lose.
    if pending and pending.records and not is_pending and plan.if_changed != "restart":
        _check_may_keep(pending, request)
        return _go_on(folder, pending, stored, request, retries_skipped=True)

    inherited: list[Record] = []
    earlier = pending or finished
    is_repeat = finished is not None and request.is_same_as(finished.job)
    if finished and is_repeat and plan.cache:
        stored = _continuing(finished.job, stored, request)
        inherited = _usable(layout, _holding(finished, folder, request), layout.manifest, plan)
        if finished.inspected_for(request).stale:
            _check_is_work_left(finished, inherited, request)
    elif finished and not is_repeat and not is_pending and plan.if_changed != "restart":
        _check_may_keep(finished, request)
        inherited = _usable(layout, _holding(finished, folder, request), layout.manifest, plan, True)
        _check_is_work_left(finished, inherited, request)
    elif plan.cache and request.output:
        inherited = _salvage(folder, request, [layout])
    elif plan.cache:
        inherited = _salvage(folder, request, relatives_of(request, cache_dir, layout))
        earlier = earlier or next(iter(_held_in(namesake_of(request.job, cache_dir))), None)
    reason = earlier.differences_from(request) if earlier and plan.cache else ""
    folder.start_over(stored, inherited)
    folder.sweep(inherited)
    return Takeover(stored, inherited, reason)


def _go_on(
    folder: Folder, pending: _Held, stored: StoredJob, request: Request, retries_skipped: bool = False
) -> Takeover:
    records = _holding(pending, folder, request)
    reason = pending.differences_from(request) if len(records) < len(pending.records) else ""
    if records != pending.records:
        # First, since the new basis would vouch for the stale rows.
        folder.journal.replace(records)
    folder.carry_on(stored)
    return Takeover(stored, resumable(folder, records, request.plan, retries_skipped), reason)


def _holding(held: _Held, folder: Folder, request: Request) -> list[Record]:
    """What is left of its records once `if_changed` has been applied to the stale ones."""
    findings = held.inspected_for(request)
    warn_of_doubts(findings)
    if findings.stale and request.plan.if_changed != "restart":
        _check_may_keep(held, request)
        return as_if_fresh(held.records, findings.stale, folder)
    return [record for record in held.records if record.segment not in findings.stale]


def _check_is_work_left(finished: _Held, inherited: list[Record], request: Request) -> None:
    # Among splits, the fix may be for another one.
    if len(inherited) == len(finished.records) and request.split is None:
        raise OutputError(
            f"{finished.layout.root} has no failed or unfinished rows, so if_changed='keep' would never run the "
            "new function. Pass if_changed='restart' to compute it again, or load the folder as it is."
        )


def _salvage(folder: Folder, request: Request, relatives: Sequence[Layout]) -> list[Record]:
    """Bring in what still holds of the most useful of these jobs."""
    found = [held for layout in relatives for held in _held_in(layout)]
    # Rows from before a `cache=False` were computed by something that the user has since put right.
    files = set(input_files(request.job.input.source))
    afresh = (held.job for held in found if held.job.basis.is_afresh)
    related = (job for job in afresh if not files or not files.isdisjoint(input_files(job.input.source)))
    since_ns = max((job.basis.started_ns for job in related), default=0)
    offers = [(held, _offer(held, request)) for held in found if held.job.basis.started_ns >= since_ns]
    if not offers:
        return []
    held, records = max(
        offers, key=lambda offer: sum(one.segment.stop - one.segment.start for one in offer[1])
    )
    if records:
        warn_of_doubts(held.inspected_for(request))
    usable = _usable(held.layout, records, held.listed_in, request.plan)
    brought = [folder.bring_in(record, held.layout) for record in usable]
    return sorted(filter(None, brought), key=lambda record: record.segment.start)


def _offer(held: _Held, request: Request) -> list[Record]:
    job = request.job_like(held.job)
    if held.job.identity == job.identity and held.job.grid == job.grid:
        valid = [(record, 0) for record in held.records]
    elif differs_only_in_files(held.job, job):
        valid = still_valid(held.job, held.records, job, request.plan)
    else:
        return []
    stale = held.inspected_for(request).stale
    return [moved(record, shift) for record, shift in valid if record.segment not in stale]


def resumable(
    folder: Folder, records: list[Record], plan: Plan, retries_skipped: bool = False
) -> list[Record]:
    layout = folder.layout
    usable = _usable(layout, records, layout.journal, plan, retries_skipped)
    if len(usable) < len(records):
        folder.journal.replace(usable)
    folder.sweep(usable)
    return usable


def _usable(
    layout: Layout, records: Sequence[Record], listed_in: AnyPath, plan: Plan, retries_skipped: bool = False
) -> list[Record]:
    retries_skipped |= not plan.accepts_skipped(sum(len(record.failures) for record in records))
    damaged = find_damage(layout, (record.segment for record in records), listed_in)
    return [
        record
        for record in records
        if not (retries_skipped and record.failures)
        and not any(part.path in damaged for part in record.segment.parts)
    ]


def _records_of(manifest: Manifest) -> list[Record]:
    failures = in_row_order(manifest.failures)
    rows = [failure.row for failure in failures]
    records = []
    for segment in manifest.segments:
        own = failures[bisect.bisect_left(rows, segment.start) : bisect.bisect_left(rows, segment.stop)]
        schemas = (manifest.arrow_schema,) if segment.parts else ()
        records.append(Record(segment=segment, failures=tuple(own), schemas=schemas))
    return records


def _continuing(old: Job, stored: StoredJob, request: Request) -> StoredJob:
    """The recorded scheme and grid stand, even if "auto" would now choose another."""
    basis = stored.job.basis.model_copy(
        update={"started_ns": old.basis.started_ns, "is_afresh": old.basis.is_afresh}
    )
    job = request.job_like(old).model_copy(update={"grid": old.grid, "basis": basis})
    return stored.model_copy(update={"job": job})


def _check_may_keep(held: _Held, request: Request) -> None:
    old, new, plan = held.job, request.job, request.plan
    kinds = {job.fingerprint.options.get("kind") for job in (old, new)}
    is_same_input = old.input.digest == new.input.digest and not held.inspected_for(request).inputs
    can_keep = is_same_input and old.grid == new.grid and len(kinds) == 1
    if plan.if_changed == "keep":
        if can_keep:
            return
        advice = (
            "if_changed='keep' needs the same input, method and batch size. Pass if_changed='restart' instead"
        )
    else:
        keep = ", if_changed='keep' to keep its finished rows after a bug fix" * can_keep
        advice = f"Pass if_changed='restart' to replace it{keep}, or choose another output"
    raise AnotherJob(f"{held.layout.root} holds another job: {held.differences_from(request)}. {advice}.")
