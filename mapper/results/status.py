"""What a folder holds, found without changing it or running any stored code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..errors import Failure, InputError
from ..fs.errors import reading
from ..fs.interface import AnyPath
from . import journal
from .documents import Job, Manifest, Publication, StopReport, StoredJob, matches_checksum, read_document
from .health import find_damage, report_damage
from .layout import SHARD_NAME, Layout
from .segments import Segment

State = Literal["finished", "running", "unfinished", "damaged"]


@dataclass(frozen=True)
class JobStatus:
    path: str
    name: str
    state: State
    input_rows: int
    done: int
    failed: int
    left: int
    output_rows: int
    size: int
    reason: str | None
    failures: tuple[Failure, ...]


def _no_job(root: AnyPath) -> InputError:
    return InputError(
        f"{root} holds no job or result. Give the `output` of one, or the `path` of its MapError."
    )


@reading()
def status_of(root: AnyPath) -> JobStatus:
    layout = Layout(root)
    is_running = layout.is_locked()
    if publication := read_document(Publication, layout.publication):
        manifest, state = publication.manifest, "running" if is_running else "unfinished"
        reason = None if is_running else "it was stopped while being published"
        return _count(root, manifest.job, state, manifest.segments, manifest.failures, (), reason)  # type: ignore[arg-type]
    if pending := read_document(StoredJob, layout.job):
        records = journal.read(layout.journal)
        skipped = tuple(failure for record in records for failure in record.failures)
        known = set(skipped)
        report = None if is_running else read_document(StopReport, layout.stop_report)
        given_up = tuple(one for one in report.failures if one not in known) if report else ()
        silence = "its process was killed" + ", or is still running: the store has no lock to tell" * (
            not layout.fs.can_lock
        )
        reason = report.reason if report else None if is_running else silence
        segments = tuple(record.segment for record in records)
        return _count(
            root, pending.job, "running" if is_running else "unfinished", segments, skipped, given_up, reason
        )
    if finished := read_document(Manifest, layout.manifest):
        damage = find_damage(layout, finished.segments, layout.manifest)
        whole = tuple(one for one in finished.segments if not any(part.path in damage for part in one.parts))
        reason = "; ".join(f"{name} {problem}" for name, problem in damage.items()) or None
        return _count(
            root, finished.job, "damaged" if damage else "finished", whole, finished.failures, (), reason
        )
    raise _no_job(root)


def _count(
    root: AnyPath,
    job: Job,
    state: State,
    segments: tuple[Segment, ...],
    skipped: tuple[Failure, ...],
    given_up: tuple[Failure, ...],
    reason: str | None,
) -> JobStatus:
    done = max(sum(one.stop - one.start for one in segments) - len(skipped), 0)
    failures = tuple(sorted(skipped + given_up, key=lambda failure: failure.row))
    return JobStatus(
        path=str(root),
        name=job.name,
        state=state,
        input_rows=job.input.rows,
        done=done,
        failed=len(failures),
        left=job.input.rows - done - len(failures),
        output_rows=sum(one.rows for one in segments),
        size=sum(one.size for one in segments),
        reason=reason,
        failures=failures,
    )


@dataclass(frozen=True)
class Verification:
    shards: int
    size: int
    is_finished: bool
    damage: dict[str, str]
    """What is wrong, by file name."""


@reading()
def verify(root: AnyPath) -> Verification:
    """Reads every byte of the result and of a job in progress. Leaves word of damage for the next run."""
    layout = Layout(root)
    finished, pending = read_document(Manifest, layout.manifest), read_document(StoredJob, layout.job)
    if not finished and not pending:
        raise _no_job(root)
    segments = set(finished.segments if finished else ())
    segments.update(record.segment for record in (journal.read(layout.journal) if pending else ()))
    damage = find_damage(layout, segments, layout.manifest, thorough=True)
    if damage:
        report_damage(layout, damage)
    if finished and not matches_checksum(layout.manifest.read_bytes()):
        damage[layout.manifest.name] = "does not match its checksum"
    if finished and not pending:
        strays = {path.name for path in root.iterdir() if SHARD_NAME.fullmatch(path.name)} - set(
            finished.shard_names
        )
        damage.update(
            dict.fromkeys(strays, "is not part of the result, and other readers would take it for one")
        )
    shards = sum(len(segment.parts) for segment in segments)
    return Verification(
        shards, sum(one.size for one in segments), finished is not None, dict(sorted(damage.items()))
    )
