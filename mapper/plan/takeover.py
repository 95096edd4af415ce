"""Decide what a call makes of what its output already holds: reuse it, go on with it, or refuse."""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from ..compute.plan import Plan
from ..errors import CorruptDataError, OutputError, in_row_order
from ..fs.interface import AnyPath
from ..results import journal
from ..results.documents import ForeignDocument, Job, Manifest, StoredJob, read_document
from ..results.folder import Folder
from ..results.health import find_damage
from ..results.journal import Record
from ..results.layout import Layout
from .fingerprint import can_adopt, differences
from .salvage import differs_only_in_files, moved, still_valid


class AnotherJob(OutputError):
    pass


def finished_result(layout: Layout) -> Manifest | None:
    try:
        return read_document(Manifest, layout.manifest)
    except ForeignDocument as error:
        raise OutputError(f"{error} Choose a new or empty folder.") from None


def stored_answer(layout: Layout, job: Job, plan: Plan) -> Manifest | None:
    """The finished result, if it is this job's and nothing is left to do. Needs no lock."""
    if not plan.cache or layout.publication.exists():
        return None
    manifest = finished_result(layout)
    if manifest is None or manifest.job.identity != job.identity:
        return None
    pending = read_document(StoredJob, layout.job)
    if (pending and pending.job.identity == job.identity) or not plan.accepts_skipped(len(manifest.failures)):
        return None
    return None if find_damage(layout, manifest.segments, layout.manifest) else manifest


def take_over(
    folder: Folder, stored: StoredJob, plan: Plan, relatives: Sequence[Layout], is_split: bool
) -> tuple[StoredJob, list[Record]]:
    """Make the folder hold this job in progress. Returns the job as stored, and the segments that it has."""
    layout, job = folder.layout, stored.job
    finished, pending = finished_result(layout), read_document(StoredJob, layout.job)
    records = journal.read(layout.journal) if pending else []

    if pending and plan.cache and can_adopt(pending.job, job):
        stored = _on_grid_of(pending.job, stored)
        folder.carry_on(stored)
        return stored, resumable(folder, records, plan)
    # A job that has committed nothing has nothing to lose.
    if pending and records and pending.job.identity != job.identity and plan.if_changed != "restart":
        _check_may_keep(layout.root, pending.job, job, plan)
        folder.carry_on(stored)
        return stored, resumable(folder, records, plan, retries_skipped=True)

    inherited: list[Record] = []
    is_repeat = finished is not None and finished.job.identity == job.identity
    is_restarting = plan.if_changed == "restart" or (pending and pending.job.identity == job.identity)
    if finished and is_repeat and plan.cache:
        stored = _on_grid_of(finished.job, stored)
        retries_skipped = not plan.accepts_skipped(len(finished.failures))
        inherited = _usable(layout, _records_of(finished), layout.manifest, retries_skipped)
    elif finished and not is_repeat and not is_restarting:
        _check_may_keep(layout.root, finished.job, job, plan)
        inherited = _usable(layout, _records_of(finished), layout.manifest, retries_skipped=True)
        # Among splits, the fix may be for another one.
        if len(inherited) == len(finished.segments) and not is_split:
            raise OutputError(
                f"{layout.root} has no failed or unfinished rows, so if_changed='keep' would never run the "
                "new function. Pass if_changed='restart' to compute it again, or load the folder as it is."
            )
    elif plan.cache:
        inherited = _salvage(folder, job, plan, relatives)
    folder.start_over(stored, inherited)
    folder.sweep(inherited)
    return stored, inherited


def _salvage(folder: Folder, job: Job, plan: Plan, relatives: Sequence[Layout]) -> list[Record]:
    """Bring in what the most useful of these jobs computed from files that the input still has."""
    offers = [
        (layout, listed_in, still_valid(old, read(), job, plan))
        for layout in relatives
        for old, listed_in, read in _jobs_in(layout)
        if differs_only_in_files(old, job)
    ]
    if not offers:
        return []
    layout, listed_in, valid = max(
        offers, key=lambda offer: sum(one.segment.stop - one.segment.start for one, _ in offer[2])
    )
    records = [moved(record, shift) for record, shift in valid]
    retries_skipped = not plan.accepts_skipped(sum(len(record.failures) for record in records))
    brought = [
        folder.bring_in(record, layout) for record in _usable(layout, records, listed_in, retries_skipped)
    ]
    return sorted(filter(None, brought), key=lambda record: record.segment.start)


def _jobs_in(layout: Layout) -> Iterator[tuple[Job, AnyPath, Callable[[], list[Record]]]]:
    with contextlib.suppress(CorruptDataError):
        if finished := read_document(Manifest, layout.manifest):
            yield finished.job, layout.manifest, functools.partial(_records_of, finished)
        if pending := read_document(StoredJob, layout.job):
            yield pending.job, layout.journal, functools.partial(journal.read, layout.journal)


def resumable(
    folder: Folder, records: list[Record], plan: Plan, retries_skipped: bool = False
) -> list[Record]:
    layout = folder.layout
    retries_skipped |= not plan.accepts_skipped(sum(len(record.failures) for record in records))
    usable = _usable(layout, records, layout.journal, retries_skipped)
    if len(usable) < len(records):
        folder.journal.replace(usable)
    folder.sweep(usable)
    return usable


def _usable(
    layout: Layout, records: Sequence[Record], listed_in: AnyPath, retries_skipped: bool
) -> list[Record]:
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


def _on_grid_of(old: Job, stored: StoredJob) -> StoredJob:
    """The recorded grid stands, even if "auto" would now choose another."""
    return stored.model_copy(update={"job": stored.job.model_copy(update={"grid": old.grid})})


def _check_may_keep(root: AnyPath, old: Job, new: Job, plan: Plan) -> None:
    changes = "; ".join(differences(old, new))
    kinds = {job.fingerprint.options.get("kind") for job in (old, new)}
    can_keep = old.input.digest == new.input.digest and old.grid == new.grid and len(kinds) == 1
    if plan.if_changed == "keep":
        if can_keep:
            return
        advice = (
            "if_changed='keep' needs the same input, method and batch size. Pass if_changed='restart' instead"
        )
    else:
        keep = ", if_changed='keep' to keep its finished rows after a bug fix" * can_keep
        advice = f"Pass if_changed='restart' to replace it{keep}, or choose another output"
    raise AnotherJob(f"{root} holds another job: {changes}. {advice}.")
