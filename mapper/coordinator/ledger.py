"""The segments that a running job has, and the facts about them."""

import bisect
import dataclasses
import functools
import time
from collections.abc import Iterable, Set
from typing import Any

import pyarrow as pa

from ..errors import Failure
from ..results import journal
from ..results.journal import Record
from ..results.segments import Segment
from ..results.writer import Written
from ..values.facts import Facts
from ..values.kinds import same_type, schema_from_bytes, schema_to_bytes
from .committer import Commit, Committer
from .scheduler import Span


def _as_read_back(schema: pa.Schema) -> pa.Schema:
    """An Arrow file does not keep every name inside a type, such as that which Parquet gives a map's entries."""
    return schema_from_bytes(schema_to_bytes(schema))


class Ledger:
    """A segment counts from when it is handed to the committer, and is taken back if that fails."""

    def __init__(
        self, records: Iterable[Record], committer: Committer, fingerprint: str, durable: bool
    ) -> None:
        self.committer = committer
        self.records: list[Record] = []
        self.facts = Facts()
        self.input_rows = self.reused = self.written = 0
        self._fingerprint = fingerprint
        self._durable = durable
        self._schemas: dict[tuple[bytes, ...], tuple[bytes, ...]] = {}
        for record in records:
            self._enter(record)
        self.gather_facts()
        self._began_at = time.monotonic() - max((record.seconds for record in self.records), default=0)

    def gather_facts(self) -> None:
        self.facts = functools.reduce(
            Facts.merge, (Facts.unpack(one.facts) for one in self.segments), Facts()
        )

    @property
    def seconds(self) -> float:
        """That the job has run, in all its runs."""
        return time.monotonic() - self._began_at

    @property
    def segments(self) -> list[Segment]:
        return [record.segment for record in self.records]

    @property
    def failures(self) -> list[Failure]:
        return [failure for record in self.records for failure in record.failures]

    def gaps(self, total: int) -> list[Span]:
        stops = [0, *(record.segment.stop for record in self.records)]
        starts = [*(record.segment.start for record in self.records), total]
        return [Span(stop, start) for stop, start in zip(stops, starts, strict=True) if stop < start]

    def add(
        self,
        span: Span,
        written: Written,
        facts: Facts,
        failures: tuple[Failure, ...] = (),
        **more: Any,
    ) -> None:
        """`more` are further fields of the segment."""
        self.facts = self.facts.merge(facts)
        fields = {"reads": (), **self._fields_of(written), **more}
        self._commit(
            Segment(*span, fingerprint=self._fingerprint, facts=facts.pack(), **fields), failures, written
        )

    def rewrite(self, record: Record, written: Written, **more: Any) -> None:
        self._commit(
            dataclasses.replace(record.segment, **self._fields_of(written), **more), record.failures, written
        )

    def _fields_of(self, written: Written) -> dict[str, Any]:
        fields = written._asdict()
        del fields["schemas"]
        return {**fields, "durable": self._durable}

    def _commit(self, segment: Segment, failures: tuple[Failure, ...], written: Written) -> None:
        record = Record(
            segment=segment, failures=failures, schemas=written.schemas, seconds=round(self.seconds, 3)
        )
        self.committer.submit(Commit(record, self._enter(record)))

    def take_back(self, commit: Commit) -> None:
        self.drop(commit.record.segment)
        for record in commit.replaces:
            self._enter(record)

    def drop(self, segment: Segment) -> None:
        index = bisect.bisect_left(self.records, segment.start, key=lambda record: record.segment.start)
        self.records[index : index + 1] = [
            one for one in self.records[index : index + 1] if one.segment != segment
        ]
        self._count(segment, -1)

    def _enter(self, record: Record) -> list[Record]:
        # A job may have 100,000 records, with only a few different schemas among them.
        schemas = self._schemas.setdefault(record.schemas, record.schemas)
        replaced = journal.supersede(self.records, record.model_copy(update={"schemas": schemas}))
        self._count(record.segment, 1)
        for old in replaced:
            self._count(old.segment, -1)
        return replaced

    def _count(self, segment: Segment, sign: int) -> None:
        self.input_rows += sign * (segment.stop - segment.start)
        self.reused += sign * segment.reused
        self.written += sign * (segment.size - segment.linked)

    def stored_unlike(self, schema: pa.Schema, names: Iterable[str] | None = None) -> list[Record]:
        """The records whose shards differ from `schema`: at all, or in the types of the named columns."""
        schema = _as_read_back(schema)
        wanted = None if names is None else [schema.field(name) for name in names]

        @functools.cache
        def differs(stored_bytes: bytes) -> bool:
            stored = schema_from_bytes(stored_bytes)
            if wanted is None:
                return not stored.equals(schema, check_metadata=True)
            names = set(stored.names)
            return any(one.name not in names or not stored.field(one.name).equals(one) for one in wanted)

        return [
            record
            for record in self.records
            if any(map(differs, record.schemas)) or (wanted is None and record.segment.is_layered)
        ]

    def layered_unlike(self, schema: pa.Schema, passed: Set[str]) -> list[Record]:
        """The records that pass other columns than these, or have the rest in other types."""
        made = [field for field in _as_read_back(schema) if field.name not in passed]

        @functools.cache
        def differs(stored_bytes: bytes) -> bool:
            stored = {field.name: field.type for field in schema_from_bytes(stored_bytes)}
            return not all(one.name in stored and same_type(stored[one.name], one.type) for one in made)

        def is_unlike(segment: Segment) -> bool:
            return bool(segment.rows) and (
                len(segment.passed) != len(passed) or bool(made and not segment.parts)
            )

        return [one for one in self.records if is_unlike(one.segment) or any(map(differs, one.schemas))]
