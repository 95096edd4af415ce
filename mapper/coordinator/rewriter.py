"""Bring a job's segments into the shape of its result: joined, of one schema, and passing the same columns."""

import functools
from collections.abc import Callable, Sequence

import pyarrow as pa

from ..compute.destination import Destination
from ..compute.rewriting import RewriteTask
from ..errors import OutputError, SchemaError
from ..results.answers import Book
from ..results.layout import Layout
from ..results.records import Record, places_of, range_of
from ..values.facts import Facts
from ..values.kinds import has_media
from ..values.metadata import tagged_fields
from .crew import Crew
from .joins import Fences, groups_in
from .layering import BYTES_A_FILE, are_sparse
from .stages import RewriteStage

MAX_REWRITES = 6


class Rewriter:
    def __init__(self, crew: Crew, destination: Destination, book: Book) -> None:
        self._crew, self._destination, self._book = crew, destination, book
        self._plan, self._ledger, self._source = crew.plan, crew.ledger, crew.source
        self._rules = self._plan.rules(self._source.schema)

    def is_layered(self, schema: pa.Schema) -> bool:
        """In the cache, media may be references, which the plain shards of `path` must not hold."""
        segments, is_cached = self._ledger.segments, Layout(self._destination.root).annex is not None
        if is_cached and any(has_media(one.type) for one in tagged_fields(schema).values()):
            return any(one.rows for one in segments)
        return self._plan.is_layered and len(schema) > 0 and any(one.is_layered for one in segments)

    def passed(self, records: Sequence[Record] | None = None) -> frozenset[str]:
        """The input's columns that every row has as they were, and that the result need not write."""
        segments = (one.segment for one in (self._ledger.records if records is None else records))
        each = {one.passed for one in segments if one.rows} if self._plan.is_layered else set()
        passed = frozenset.intersection(*map(frozenset, each)) if each else frozenset()
        return passed - self._rules.converted

    def adopt_declared_types(self) -> None:
        """In shards from before `schema=` was given. Those that do not convert exactly must run again."""
        declared = self._rules.declared_fields.keys() - self.passed()
        self._widen(self._ledger.stored_unlike(self._rules.schema(self._ledger.facts), declared), False)

    def join(self, fences: Fences) -> None:
        groups = groups_in(self._ledger.records, fences)
        size = sum(one.segment.size + BYTES_A_FILE for group in groups for one in group)
        for refusal in self._run("joining pieces into shard", groups, self.join_task, size):
            raise refusal

    def join_task(self, records: Sequence[Record]) -> RewriteTask:
        """By their own facts alone, so that a segment never depends on rows outside it."""
        facts = functools.reduce(Facts.merge, (Facts.unpack(one.segment.facts) for one in records))
        return self._task(records, facts.pack(), self.passed(records), self._plan.is_layered)

    def conform(self) -> pa.Schema:
        """Rewrite the segments that are not as the result needs them. Their columns, once filled, may widen others."""
        ledger = self._ledger
        for _ in range(MAX_REWRITES):
            schema = self._rules.schema(ledger.facts)
            if not self.is_layered(schema):
                unlike, keeps_links = ledger.stored_unlike(schema), False
            else:
                unlike, keeps_links = (
                    ledger.layered_unlike(schema, self.passed()),
                    not are_sparse(ledger.segments),
                )
                unlike = unlike or [
                    one for one in ledger.records if one.segment.is_reordered and not keeps_links
                ]
            if not unlike:
                return schema
            for refusal in self._widen(unlike, keeps_links):
                raise refusal
        raise SchemaError(
            f"shards do not keep the types {schema} when written. Declare plainer ones with schema=."
        )

    def _widen(self, records: Sequence[Record], keeps_links: bool) -> list[SchemaError]:
        if not records:
            return []
        facts, passed = self._ledger.facts.pack(), self.passed()
        task_for = functools.partial(self._task, facts=facts, passed=passed, keeps_links=keeps_links)
        return self._run("widening types in shard", [[one] for one in records], task_for, None)

    def _task(
        self, records: Sequence[Record], facts: str, passed: frozenset[str], keeps_links: bool
    ) -> RewriteTask:
        pieces = list(zip((one.segment for one in records), places_of(records), strict=True))
        start, stop = range_of(records)
        window = self._source.window(start, stop)
        return RewriteTask(pieces, start, window, self._plan, facts, passed, keeps_links, self._destination)

    def _run(
        self,
        doing: str,
        groups: Sequence[Sequence[Record]],
        task_for: Callable[[Sequence[Record]], RewriteTask],
        size: int | None,
    ) -> list[SchemaError]:
        stage = RewriteStage(
            doing, groups, task_for, self._crew.runtime.backend.workers, self._ledger, self._book
        )
        self._crew.run(stage, size)
        for failure in stage.scheduler.failures:
            raise OutputError(
                f"the shard at row {groups[failure.row][0].segment.start} of {self._destination.root} could not be "
                f"rewritten: {failure.message}. Run the same call again; finished shards are kept."
            )
        if any(one.segment.is_layered for group in groups for one in group):
            self._ledger.gather_facts()
        return stage.refusals
