"""The segments that a running job has, and the facts about them."""

import bisect
import dataclasses
import functools
from collections.abc import Iterable

import pyarrow as pa

from ..errors import Failure
from ..results import journal
from ..results.journal import Record
from ..results.segments import Segment
from ..results.writer import Written
from ..values.facts import Facts
from ..values.kinds import schema_from_bytes
from .committer import Commit, Committer
from .scheduler import Span


class Ledger:
    """A segment counts from when it is handed to the committer, and is taken back if that fails."""

    def __init__(
        self, records: Iterable[Record], committer: Committer, fingerprint: str, durable: bool
    ) -> None:
        self.committer = committer
        self.records: list[Record] = []
        self.facts = Facts()
        self.input_rows = self.size = 0
        self._fingerprint = fingerprint
        self._durable = durable
        self._schemas: dict[tuple[bytes, ...], tuple[bytes, ...]] = {}
        for record in records:
            self.facts = self.facts.merge(Facts.unpack(record.segment.facts))
            self._enter(record)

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
        reads: tuple[str, ...] = (),
        variables: tuple[tuple[str, str], ...] = (),
    ) -> None:
        self.facts = self.facts.merge(facts)
        segment = Segment(*span, 0, self._fingerprint, self._durable, (), facts.pack(), reads, variables)
        self.rewrite(Record(segment=segment, failures=failures), written)

    def rewrite(self, record: Record, written: Written) -> None:
        rows = sum(part.rows for part in written.parts)
        segment = dataclasses.replace(record.segment, rows=rows, durable=self._durable, parts=written.parts)
        record = Record(segment=segment, failures=record.failures, schemas=written.schemas)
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
        self.size += sign * segment.size

    def stored_unlike(self, schema: pa.Schema, names: Iterable[str] | None = None) -> list[Record]:
        """The records whose shards differ from `schema`: at all, or in the types of the named columns."""
        wanted = None if names is None else [schema.field(name) for name in names]

        @functools.cache
        def differs(stored_bytes: bytes) -> bool:
            stored = schema_from_bytes(stored_bytes)
            if wanted is None:
                return not stored.equals(schema, check_metadata=True)
            return any(
                one.name not in stored.names or not stored.field(one.name).equals(one) for one in wanted
            )

        return [record for record in self.records if any(map(differs, record.schemas))]
