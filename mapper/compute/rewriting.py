"""The tasks that call no function: rewrite segments, copy a block of the input, and check a file."""

import functools
from collections.abc import Sequence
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
from .strands import File, Loom, Piece, strands_of

MIN_LINKED_BYTES = 16 << 10
"""In a join, a smaller file costs less to write again than to keep."""


class Rewritten(NamedTuple):
    written: Written
    facts: Facts
    """Of the columns that it no longer passes."""
    given: Given | None


class RewriteTask(NamedTuple):
    """Makes one segment of some. It gets the types of `facts`, and the columns that they passed but others changed."""

    pieces: Sequence[Piece]
    start: int
    source: Source
    """Their range of the input."""
    plan: Plan
    facts: str
    """Packed."""
    passed: frozenset[str]
    keeps_links: bool
    destination: Destination

    def run(self, context: Context | None) -> Rewritten | SchemaError | list[int]:
        """Returns the error if a value does not convert exactly, or which of the segments are damaged."""
        segments, layout = [segment for segment, _ in self.pieces], Layout(self.destination.root)
        rules = self.plan.rules(self.source.schema)
        # Or else the damage would get a new, valid checksum.
        if damaged := [
            number
            for number, segment in enumerate(segments)
            if any(damage_to(part, layout.locate(part.path), thorough=True) for part in segment.files)
        ]:
            return damaged
        loom = Loom(*strands_of(self.pieces, self.start, layout), self.source, self.start, rules, self.passed)
        filling = loom.facts_of_filling()
        try:
            schema = rules.schema(Facts.unpack(self.facts).merge(filling))
        except SchemaError as error:
            return SchemaError(str(error))
        made = without_columns(schema, self.passed)
        least_bytes = MIN_LINKED_BYTES if segments[1:] else 0
        linked = {part for one in segments if one.is_reordered and self.keeps_links for part in one.parts}

        def may_keep(file: File) -> bool:
            return (
                file.part in linked
                and file.part.size >= least_bytes
                and all(
                    one.name in file.part.columns and same_type(file.schema.field(one.name).type, one.type)
                    for one in made
                )
            )

        embeds = self.plan.stands_alone and any(one.is_layered for one in segments)
        warn = functools.cache(context.warn if context else lambda text: None) if embeds else None
        try:
            with self.destination.writer(self.start) as writer:
                written = loom.weave(writer, schema, may_keep, warn)
        except SchemaError as error:
            last = self.start + self.source.rows - 1
            return SchemaError(f"rows {self.start} to {last}: {error.__context__ or error}")
        written = written._replace(linked=min(written.linked, sum(one.linked for one in segments)))
        return Rewritten(written, filling, self._given(segments))

    def _given(self, segments: Sequence[Segment]) -> Given | None:
        givens = [one.given for one in segments if one.given]
        filled = {name for one in segments for name in one.passed} - self.passed
        if len(givens) < len(segments) or not (filled or segments[1:]):
            return segments[0].given if len(givens) == len(segments) else None
        given = given_of(self.source, filled.union(*(one.columns for one in givens)), self.plan)
        self.source.check()
        return given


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
