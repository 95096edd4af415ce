"""The segments of an earlier job that still hold, when its folder of inputs gains, changes or loses files."""

import bisect
import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ..compute.plan import Plan
from ..results.documents import Job
from ..results.records import Record
from ..sources.restore import files_end_to_end
from ..values.facts import Facts


def _files(job: Job) -> list[dict[str, Any]]:
    return [file for file in files_end_to_end(job.input.source) if file["rows"]]


def file_edges(job: Job) -> list[int]:
    """Where segments should end so that a file's rows can be kept apart from its neighbours'."""
    edges = accumulate(file["rows"] for file in _files(job))
    return sorted({row for edge in edges for row in (edge - edge % job.grid, edge + -edge % job.grid)})


def _without_files(description: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_files(value) if key == "of" else value
        for key, value in description.items()
        if key != "files"
    }


def differs_only_in_files(old: Job, new: Job) -> bool:
    def rest(job: Job) -> object:
        reading = _without_files(job.input.source)
        # A new file may widen the input's types, and the function then sees other values.
        return job.recipe, job.fingerprint.declared, job.grid, job.input.schema_digest, reading

    return bool(_files(old) and _files(new)) and old.identity != new.identity and rest(old) == rest(new)


def still_valid(old: Job, records: Sequence[Record], new: Job, plan: Plan) -> list[tuple[Record, int]]:
    """The records whose rows are in the new input too, each with how far they have moved."""
    old_files, new_files = _files(old), _files(new)
    old_starts = [0, *accumulate(file["rows"] for file in old_files)]
    places: dict[str, list[int]] = {}
    for file, start in zip(
        new_files, accumulate((file["rows"] for file in new_files), initial=0), strict=False
    ):
        places.setdefault(repr(sorted(file.items())), []).append(start)
    shifts = []
    for file, start in zip(old_files, old_starts, strict=False):
        found = places.get(repr(sorted(file.items())))
        shifts.append(found.pop(0) - start if found else None)

    valid = []
    for record in records:
        start, stop = record.segment.start, record.segment.stop
        moves = set(shifts[bisect.bisect_right(old_starts, start) - 1 : bisect.bisect_left(old_starts, stop)])
        shift = moves.pop() if len(moves) == 1 else None
        # A short last batch is another batch once rows follow it.
        is_whole = stop % new.grid == 0 or stop == new.input.rows
        if shift is not None and is_whole and not (shift and plan.is_positional):
            valid.append((record, shift))
    return valid


def moved(record: Record, shift: int) -> Record:
    segment = record.segment
    facts = Facts.unpack(segment.facts).shifted(shift).pack() if shift else segment.facts
    segment = dataclasses.replace(
        segment, start=segment.start + shift, stop=segment.stop + shift, facts=facts
    )
    failures = tuple(dataclasses.replace(one, row=one.row + shift) for one in record.failures)
    return Record(segment=segment, failures=failures, schemas=record.schemas, is_piece=record.is_piece)
