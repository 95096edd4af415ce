"""The tasks that call no function: rewrite a segment, copy a block of the input, and check a file."""

import functools
from typing import Any, NamedTuple

from mapper_workers.protocol import Context

from ..errors import SchemaError
from ..fs.interface import AnyPath
from ..results.layout import Layout
from ..results.segments import Given, Part, Segment, damage_to
from ..results.writer import Written
from ..sources.source import Source
from ..values.facts import Facts
from ..values.kinds import same_type
from ..values.tables import without_columns
from .destination import Destination
from .keys import given_of
from .plan import Plan
from .strands import File, Loom, StoredRows


class Rewritten(NamedTuple):
    written: Written
    facts: Facts
    """Of the columns that it no longer passes."""
    given: Given | None


class RewriteTask(NamedTuple):
    """Gives a segment the job's types, and the columns that it passed but others changed."""

    segment: Segment
    source: Source
    """Its input rows."""
    plan: Plan
    facts: str
    """The job's, packed."""
    passed: frozenset[str]
    keeps_links: bool
    destination: Destination

    def run(self, context: Context) -> Rewritten | SchemaError | None:
        """Returns the error if a value does not convert exactly, and None if the segment is damaged."""
        segment, layout, rules = (
            self.segment,
            Layout(self.destination.root),
            self.plan.rules(self.source.schema),
        )
        # Or else the damage would get a new, valid checksum.
        if any(damage_to(part, layout.locate(part.path), thorough=True) for part in segment.files):
            return None
        stored, passed = StoredRows(layout, segment), frozenset(segment.passed)
        loom = Loom(
            list(stored.strands(passed)), stored.origins, self.source, segment.start, rules, self.passed
        )
        filling = loom.facts_of_filling()
        try:
            schema = rules.schema(Facts.unpack(self.facts).merge(filling))
        except SchemaError as error:
            return SchemaError(str(error))
        made = without_columns(schema, self.passed)

        def may_keep(file: File) -> bool:
            return self.keeps_links and all(
                one.name in file.part.columns and same_type(file.schema.field(one.name).type, one.type)
                for one in made
            )

        warn = functools.cache(context.warn) if self.plan.stands_alone and segment.is_layered else None
        try:
            with self.destination.writer(segment.start) as writer:
                written = loom.weave(writer, schema, may_keep, warn)
        except SchemaError as error:
            return SchemaError(f"rows {segment.start} to {segment.stop - 1}: {error.__context__ or error}")
        given = segment.given
        if filled := passed - self.passed:
            given = given and given_of(self.source, filled.union(given.columns), self.plan)
            self.source.check()
        return Rewritten(written._replace(linked=min(written.linked, segment.linked)), filling, given)


class CopyTask(NamedTuple):
    start: int
    source: Source
    destination: Destination

    def run(self, _: Any) -> Written:
        with self.destination.writer(self.start) as writer:
            for batch in self.source.batches(0, self.source.rows):
                writer.add(batch)
            self.source.check()
        return writer.written


class CheckTask(NamedTuple):
    root: AnyPath
    part: Part

    def run(self, _: Any) -> bool:
        """Whether it is whole."""
        try:
            return not damage_to(self.part, Layout(self.root).locate(self.part.path), thorough=True)
        except OSError:
            return False
