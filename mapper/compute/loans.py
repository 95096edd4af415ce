"""The answers that earlier jobs lend to a task, in place of calls."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..fs.interface import AnyPath
from ..results.answers import Answers, Pattern
from ..results.layout import Layout
from ..results.segments import Segment
from ..sources.source import Indices
from ..values.alike import repeated
from ..values.facts import OLD_COLUMN_ROW, Facts
from ..values.tables import SchemaRules
from .strands import StoredRows, Strand, groups_of

NO_LOT = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Lender:
    root: AnyPath
    segment: Segment
    inputs: frozenset[str]
    embedded: frozenset[str]
    """These two are as on its page."""


class Lot(NamedTuple):
    """The answers of one lender that have one pattern."""

    lender: Lender
    pattern: Pattern

    def passed(self, rules: SchemaRules) -> frozenset[str]:
        pattern = self.pattern
        unnamed = (
            rules.source_fields.keys() - rules.removed - set(pattern.scope.named) if pattern.merges else ()
        )
        return frozenset((*pattern.passed, *unnamed))

    @property
    def stale(self) -> frozenset[str]:
        """A column that the call left alone holds the lender's input, which is known to be ours only if it was read."""
        scope, passed = self.pattern.scope, frozenset(self.pattern.passed)
        return (
            self.lender.inputs.difference(scope.named)
            | passed.difference(scope.read)
            | (passed & self.lender.embedded)
        )

    def facts(self, calls: int, first_row: int, rules: SchemaRules) -> Facts:
        facts = repeated(Facts.from_json(json.loads(self.pattern.facts)), calls).shifted(first_row)
        if self.pattern.merges:
            facts.fields.update({name: Facts(count=facts.count) for name in self.passed(rules)})
            for name in facts.fields.keys() & rules.source_indices.keys():
                facts.fields[name].position = (OLD_COLUMN_ROW, rules.source_indices[name])
        return facts


class Loan(NamedTuple):
    is_by_batch: bool
    call_rows: int
    rows: int
    """Of the task."""
    answers: Answers
    """One for each call of the task. `pattern` is the number of a lot."""
    lots: dict[int, Lot]

    def rows_to_run(self) -> Indices:
        """Counted from the task's start, as all rows are here."""
        return np.flatnonzero(np.repeat(self.answers["pattern"] == NO_LOT, self.call_rows)[: self.rows])

    def answered_rows(self) -> Indices:
        return np.flatnonzero(np.repeat(self.answers["pattern"] != NO_LOT, self.call_rows)[: self.rows])

    def between(self, start: int, stop: int) -> "Loan":
        answers = self.answers[start // self.call_rows : -(-stop // self.call_rows)]
        used = set(np.unique(answers["pattern"]).tolist())
        return self._replace(
            rows=stop - start, answers=answers, lots={n: one for n, one in self.lots.items() if n in used}
        )

    def _calls_by_lot(self) -> Iterator[tuple[Lot, Indices]]:
        return ((self.lots[n], calls) for n, calls in groups_of(self.answers["pattern"]) if n != NO_LOT)

    def taken(self, start: int) -> Answers:
        """With `start` and `count` of their rows in the input."""
        answers = self.answers[calls := np.flatnonzero(self.answers["pattern"])]
        answers["start"] = start + calls * self.call_rows
        answers["count"] = np.minimum(self.call_rows, self.rows - calls * self.call_rows)
        return answers

    def add_counts(self, counts: Indices) -> None:
        """Enter the output rows of each input row that is answered."""
        if not self.is_by_batch:
            counts += self.answers["count"] * (self.answers["pattern"] != NO_LOT)
            return
        for lot, calls in self._calls_by_lot():
            for call in calls.tolist():
                own = counts[call * self.call_rows :][: self.call_rows]
                if lot.pattern.kept:
                    own[:] = np.unpackbits(np.frombuffer(bytes.fromhex(lot.pattern.kept), np.uint8))[
                        : len(own)
                    ]
                elif (count := self.answers["count"][call]) == len(own):
                    own[:] = 1
                else:
                    own[0] = count

    def facts(self, start: int, rules: SchemaRules) -> Facts:
        each = (
            lot.facts(len(calls), start + int(calls[0]) * self.call_rows, rules)
            for lot, calls in self._calls_by_lot()
        )
        return functools.reduce(Facts.merge, each, Facts())

    def strands(self, outputs_before: Indices, rules: SchemaRules, has_files: bool) -> Iterator[Strand]:
        alike: dict[tuple[Lender, frozenset[str], frozenset[str]], list[Indices]] = {}
        for lot, calls in self._calls_by_lot():
            alike.setdefault((lot.lender, lot.passed(rules), lot.stale), []).append(calls)
        stored = functools.cache(lambda lender: StoredRows(Layout(lender.root), lender.segment))
        for (lender, passed, stale), groups in alike.items():
            calls = np.sort(np.concatenate(groups))
            counts = self.answers["count"][calls].astype(np.int64)
            at = spread(outputs_before[calls * self.call_rows], counts)
            if has_files:
                yield from stored(lender).some(
                    spread(self.answers["start"][calls], counts), at, passed, stale
                )
            else:
                yield Strand(at, passed)


def spread(starts: Indices, counts: Indices) -> Indices:
    """The ranges that start at these numbers, end to end."""
    numbers: Indices = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    return numbers
