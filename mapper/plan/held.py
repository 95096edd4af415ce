"""The jobs that a folder holds, finished or not."""

import bisect
import contextlib
from typing import NamedTuple

from ..errors import CorruptDataError, OutputError, in_row_order
from ..fs.interface import AnyPath
from ..results import journal
from ..results.documents import ForeignDocument, Job, Manifest, StoredJob, manifest_in, read_document
from ..results.layout import Layout
from ..results.records import Record
from ..results.segments import Segment
from ..values.kinds import schema_from_bytes, schema_to_bytes


class Held(NamedTuple):
    layout: Layout
    job: Job
    listed_in: AnyPath
    records: list[Record]

    @property
    def segments(self) -> list[Segment]:
        return [record.segment for record in self.records]


def finished_result(layout: Layout) -> Manifest | None:
    try:
        return manifest_in(layout)
    except ForeignDocument as error:
        raise OutputError(f"{error} Choose a new or empty folder.") from None


def finished_in(layout: Layout) -> Held | None:
    manifest = finished_result(layout)
    return Held(layout, manifest.job, layout.manifest, _records_of(manifest)) if manifest else None


def pending_in(layout: Layout) -> Held | None:
    stored = read_document(StoredJob, layout.job)
    return Held(layout, stored.job, layout.journal, journal.read(layout.journal)) if stored else None


def held_in(layout: Layout | None) -> list[Held]:
    """Nothing, where it cannot be read."""
    with contextlib.suppress(CorruptDataError, OutputError):
        return list(filter(None, (pending_in(layout), finished_in(layout)))) if layout else []
    return []


def former_in(layout: Layout) -> list[Held]:
    return [
        Held(layout, one.job, layout.former, list(one.records)) for one in journal.former_jobs(layout.former)
    ]


def _records_of(manifest: Manifest) -> list[Record]:
    failures = in_row_order(manifest.failures)
    rows = [failure.row for failure in failures]
    schema = manifest.arrow_schema
    if manifest.layers:  # Its parts have these types, but need not have this very schema.
        schema = schema_to_bytes(schema_from_bytes(schema).with_metadata({"mapper.layer": "1"}))
    seconds = next((step.seconds or 0.0 for step in (manifest.history or ())[-1:]), 0.0)
    records = []
    for segment in manifest.computed:
        own = failures[bisect.bisect_left(rows, segment.start) : bisect.bisect_left(rows, segment.stop)]
        schemas = (schema,) if segment.parts else ()
        records.append(Record(segment=segment, failures=tuple(own), schemas=schemas, seconds=seconds))
    return records
