"""Tell whether stored rows still hold: whether the files and variables that they depend on are as they were.

A function cannot be asked what it will read, so these are no part of a job's identity. They are checked each
time that stored rows are about to be used.
"""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..fs.interface import AnyPath
from ..fs.marks import ABSENT, FOLDER, Likeness, Mark, likeness, listing_of, mark_of, pinned_mark_of
from ..results import reads
from ..results.documents import Job
from ..results.folder import Folder
from ..results.layout import Layout
from ..results.reads import Reads
from ..results.records import Record
from ..results.segments import Segment
from ..warning import warn
from .named_files import dependencies, located

MAX_NAMED_CHANGES = 3
_RECORD_LOST = Mark("the record of the files that it read", 0)


Rule = Callable[[AnyPath, Job, Sequence[Segment]], tuple[str, set[Segment]]]
"""A further reason not to take some of a stored job's segments."""


def variable_digest(name: str, value: str | None) -> str:
    return hashlib.blake2b(ascii((name, value)).encode(), digest_size=8).hexdigest()


class Findings(NamedTuple):
    stale: set[Segment]
    files: list[str]
    """Each a clause, such as "prompt.txt has changed"."""
    variables: list[str]
    inputs: list[str]
    doubts: list[str]
    """Paths of large files that may have been replaced."""

    @property
    def changes(self) -> list[str]:
        found = [*self.inputs, *self.files, *self.variables]
        more = [f"and so have {len(found) - MAX_NAMED_CHANGES:,} more"] * (len(found) > MAX_NAMED_CHANGES)
        return found[:MAX_NAMED_CHANGES] + more


class _Look(NamedTuple):
    changed: dict[str, Mark]
    """By absolute path."""
    doubts: list[str]


class Freshness:
    """Looks at each record once, however many segments and jobs share it."""

    def __init__(self, depends_on: Sequence[str], working_folder: str, rules: Sequence[Rule] = ()) -> None:
        self._rules = rules
        self._depends_on = depends_on
        self._folder = working_folder
        self._looks: dict[str, _Look] = {}

    def forget(self) -> None:
        self._looks.clear()

    def of(self, layout: Layout, job: Job, segments: Sequence[Segment]) -> Findings:
        if not segments:
            return Findings(set(), [], [], [], [])
        references = {reference for segment in segments for reference in segment.reads or ()}
        looks = {one: self._look(one, layout) for one in (*job.basis.named, *sorted(references))}
        inputs = [self._look(one, layout, is_input=True) for one in job.basis.inputs]
        for_all = self._new_dependencies(layout, job)
        for_all.update(pair for one in job.basis.named for pair in looks[one].changed.items())
        changed = for_all | {path: mark for look in looks.values() for path, mark in look.changed.items()}
        for path in self._written_among(changed, references, layout):
            del changed[path]
        replaced = [path for look in inputs for path in look.changed]
        pairs = {pair for segment in segments for pair in segment.variables}
        reset = {(name, was) for name, was in pairs if variable_digest(name, os.environ.get(name)) != was}
        outdated = {one for one, look in looks.items() if not changed.keys().isdisjoint(look.changed)}
        stale = {
            segment
            for segment in (segments if changed or reset or replaced else ())
            # An earlier release kept no record: its rows are taken to have read what the others did.
            if replaced
            or segment.reads is None
            or not changed.keys().isdisjoint(for_all)
            or not outdated.isdisjoint(segment.reads)
            or not reset.isdisjoint(segment.variables)
        }
        files = [
            f"{mark.path} {'is new' if mark.size == ABSENT else 'has changed'}" for mark in changed.values()
        ]
        for rule in self._rules:
            reason, unwanted = rule(layout.root, job, segments)
            files += [reason] * bool(unwanted)
            stale |= unwanted
        return Findings(
            stale,
            files,
            [f"the variable {name} has changed" for name in sorted({name for name, _ in reset})],
            [f"the input {path} holds other bytes" for path in replaced],
            sorted({path for look in (*looks.values(), *inputs) for path in look.doubts}),
        )

    def _look(self, reference: str, layout: Layout, is_input: bool = False) -> _Look:
        if (record := None if reference in self._looks else reads.load(reference, layout)) is not None:
            look = self._looks[reference] = _Look({}, [])
            for mark, path in self._moved(record):
                found, is_stamped = likeness(mark, path), is_input or mark.is_pinned
                if found is Likeness.SAME or (is_stamped and not _has_same_stamp(mark, path)):
                    continue  # Then it is another input, which the job's identity shows.
                if found is Likeness.SAME_SAMPLES and (is_stamped or _is_copy(mark, path, record)):
                    look.doubts.append(path)
                else:
                    look.changed[os.path.normpath(path)] = mark
        return self._looks.get(reference) or _Look({_RECORD_LOST.path: _RECORD_LOST}, [])

    def _moved(self, record: Reads) -> Iterator[tuple[Mark, str]]:
        """The files whose times differ, and where each is. This loop is what a cache hit costs."""
        then, now = os.path.join(record.working_folder, ""), os.path.join(self._folder, "")
        for fields in zip(*record.columns, strict=True):
            name = fields[0]
            path = name if name[0] == "/" or "://" in name else now + name
            try:
                found = os.stat(path)
                if (
                    found.st_ctime_ns != fields[3]
                    or found.st_mtime_ns != fields[2]
                    or found.st_size != fields[1]
                ):
                    yield Mark(*fields), path
            except OSError:
                yield Mark(*fields), path
            if then != now and name.startswith(then) and then != "/":
                # The function may have made this path from its working folder.
                yield Mark(*fields), now + name.removeprefix(then)

    def _new_dependencies(self, layout: Layout, job: Job) -> dict[str, Mark]:
        if not self._depends_on:
            return {}
        records = filter(None, (reads.load(reference, layout) for reference in job.basis.named))
        known = {path for record in records for path in record.columns[0]}
        new = (path for path in dependencies(self._depends_on, layout, self._folder) if path not in known)
        return {os.path.normpath(located(path, self._folder)): Mark(path, ABSENT) for path in new}

    def _written_among(self, changed: dict[str, Mark], references: Iterable[str], layout: Layout) -> set[str]:
        """Files that the job wrote, and listed folders that it wrote into."""
        found = set()
        records = filter(None, (reads.load(reference, layout) for reference in references if changed))
        for record in records:
            then = os.path.join(record.working_folder, "")
            for path in (*record.written, str(layout.root)):
                for one in (path, os.path.join(self._folder, path.removeprefix(then))):
                    found |= changed.keys() & {one}
                    if (listed := changed.get(folder := os.path.dirname(one))) and listed.size == FOLDER:
                        found.add(folder)
        return found


def warn_of_doubts(findings: Findings) -> None:
    for path in findings.doubts[:1]:
        warn(
            f"{path} has been moved, copied or rewritten since stored rows were computed from it. It is too large to "
            "have been hashed whole, but its size and samples of it are the same, so those rows are used. "
            "If its contents have changed, pass cache=False."
        )


def _has_same_stamp(mark: Mark, path: str) -> bool:
    found = os.stat(path)
    return (found.st_size, found.st_mtime_ns) == (mark.size, mark.mtime_ns)


def _is_copy(mark: Mark, path: str, record: Reads) -> bool:
    """Each machine may hold its own download of a model, with times of its own."""
    found = os.stat(path)
    is_edited_in_place = found.st_ino == mark.inode and found.st_mtime_ns != mark.mtime_ns
    return record.machine != reads.this_machine() and not is_edited_in_place


def _as_it_is(mark: Mark) -> Mark | None:
    return (listing_of if mark.size == FOLDER else pinned_mark_of if mark.is_pinned else mark_of)(mark.path)


def as_if_fresh(records: Sequence[Record], stale: set[Segment], folder: Folder) -> list[Record]:
    """For `if_changed="keep"`: from here on, these rows go with the files and variables as they are now."""
    renewed: dict[str, tuple[str, ...]] = {}

    def renew(reference: str) -> tuple[str, ...]:
        if reference not in renewed:
            old = reads.load(reference, folder.layout) or Reads.of([], [], "")
            marks = map(_as_it_is, old.marks)
            new = Reads.of(list(filter(None, marks)), old.written, os.getcwd())
            renewed[reference] = reads.store(new, folder.layout, folder.durable)
        return renewed[reference]

    def freshen(segment: Segment) -> Segment:
        return dataclasses.replace(
            segment,
            on_promise=False,
            token="",  # They are this job's by the user's word, and no answer for another.
            reads=tuple(new for reference in segment.reads or () for new in renew(reference)),
            variables=tuple(
                (name, variable_digest(name, os.environ.get(name))) for name, _ in segment.variables
            ),
        )

    return [
        record.model_copy(update={"segment": freshen(record.segment)}) if record.segment in stale else record
        for record in records
    ]
