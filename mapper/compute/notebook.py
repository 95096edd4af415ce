"""Note the key of each call as a task runs, so that a later job can take its answer."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..results.answers import ANSWER, Answers, Pattern, Scope, Section
from ..sources.source import as_array
from ..values.alike import MANY, likeness_of, reduced, signs_of
from ..values.columns import is_untouched
from ..values.facts import Facts
from ..values.features import ClassLabel, features_in
from ..values.hashing import Keys
from ..values.tables import Rows, TableBuilder
from .draws import Draws
from .keys import key_of_batch, keys_of_rows, scope_of
from .plan import Plan
from .row import Seen

WORTH_NOTING_SECONDS = 15e-6
"""A row. Noting one costs about a twentieth of this, and finding it again a fifth."""
WORTH_SPLITTING_SECONDS = 200e-6
"""A row of a batch, which is then noted in case a later job has `reuse="rows"`."""
DEAR_BATCH_SECONDS = 0.02
FEW_CALLS = 256
"""A job of no more notes its calls however cheap they are."""
MIN_PAGE_SECONDS = 0.1
FREE_PATTERNS, PATTERNS_A_SECOND = 64, 1000
"""Each costs the conversion of one row."""


def passed_in(rows: Rows, builder: TableBuilder) -> frozenset[str]:
    converted = builder.rules.converted
    return frozenset(
        name for name, one in rows.columns.items() if is_untouched(one) and name not in converted
    )


@dataclasses.dataclass
class _OpenSection:
    numbers: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    patterns: list[Pattern] = dataclasses.field(default_factory=list)
    pieces: list[Answers] = dataclasses.field(default_factory=list)
    """Until the task ends, `start` and `count` are of input rows."""
    seconds: float = 0.0

    def number_of(self, likeness: Hashable, make: Callable[[], Pattern]) -> int:
        if (number := self.numbers.setdefault(likeness, len(self.patterns))) == len(self.patterns):
            self.patterns.append(make())
        return number


class Notebook:
    def __init__(
        self, plan: Plan, builder: TableBuilder, draws: Draws | None, born_ns: int | None, input_rows: int
    ) -> None:
        """It notes nothing without `born_ns`. `input_rows` are those of the whole job."""
        self.seen = Seen()
        self.noted = 0
        self.has_drawn = False
        self.is_uneven = False
        """Whether a batch gave another number of rows, so that none can be told which input it is of."""
        self._plan, self._builder = plan, builder
        self._fields = builder.rules.source_fields
        self._draws = draws if plan.seed is None else None
        self._born_ns, self._notes_all = born_ns, input_rows <= FEW_CALLS or plan.is_paid or plan.is_trial
        if plan.feed == "any_rows":  # Its maker knows whether a row is worth finding again.
            self._notes_all = bool(plan.reuse)
        self._has_few_batches = input_rows <= FEW_CALLS * plan.grid
        self._named = set(builder.rules.declared_fields)
        self._scopes: dict[Hashable, Scope] = {}
        self._labelled = {
            name
            for name, field in self._fields.items()
            if any(isinstance(one, ClassLabel) for one in features_in(field))
        }
        self._drew = False
        self._drew_at = self._seconds_a_call = self._seconds = 0.0
        self._calls = 0
        if self._draws:
            self._draws.happened()

    @property
    def read(self) -> set[str]:
        """A column that `schema=` converts counts, whether or not the function reads it."""
        return self.seen.read | self._builder.rules.converted

    def turn_page(self) -> None:
        self._sections = {False: _OpenSection(), True: _OpenSection()}

    def count_calls(self, count: int, began_at: float, seconds: float) -> None:
        """A draw at any time since the first of them began may have been theirs."""
        self._seconds_a_call = seconds / max(count, 1)
        self._seconds, self._calls = self._seconds + seconds, self._calls + count
        if self._draws and (self._draws.happened() or self._plan.holds_generator):
            self._drew_at = time.monotonic()
        self._drew = self._drew_at >= began_at
        # Ids made of nothing would match every row, and so come again in every other dataset.
        self._drew |= self._plan.makes_ids and not self.seen.read
        self.has_drawn |= self._drew

    def _is_worth(self, seconds_a_call: float, least_seconds: float = WORTH_NOTING_SECONDS) -> bool:
        return self._born_ns is not None and (self._notes_all or seconds_a_call >= least_seconds)

    def note_rows(
        self,
        batch: pa.RecordBatch,
        numbers: Sequence[int],
        rows: Rows,
        counts: Sequence[int] | None,
        shapes: Callable[[], Iterable[Hashable]],
        alone: Callable[[int], Rows],
    ) -> None:
        """Of the rows last added to the builder.

        `shapes` gives for each output row what its columns do not show, and `alone` the output of one call.
        """
        if self._is_worth(self._seconds_a_call):
            seconds, passed = self._seconds_a_call * len(numbers), passed_in(rows, self._builder)
            self._note_rows([batch], numbers, rows, passed, counts, shapes(), alone, seconds)

    def note_batch(
        self, table: pa.Table, numbers: Sequence[int], rows: Rows, mask: list[bool] | None
    ) -> None:
        plan, count, seconds = self._plan, len(numbers), self._seconds_a_call
        passed = functools.cache(lambda: passed_in(rows, self._builder))
        least_seconds = 0 if self._has_few_batches else min(count * WORTH_NOTING_SECONDS, DEAR_BATCH_SECONDS)
        is_on_grid = plan.feed == "batches" and numbers[-1] - numbers[0] + 1 == count
        if is_on_grid and self._is_worth(seconds, least_seconds):
            scope, section = self._scope(rows, passed()), self._sections[True]
            kept = "" if mask is None else np.packbits(mask).tobytes().hex()
            pattern = self._pattern(
                section, scope, rows, passed(), self._builder.latest, numbers[0], rows.count, kept
            )
            key = key_of_batch(table, scope.read, numbers[0], plan)
            self._enter(section, key[None], numbers[:1], count, pattern, seconds)
        self.is_uneven |= mask is None and rows.count != count
        least_seconds = WORTH_NOTING_SECONDS if plan.reuse == "rows" else WORTH_SPLITTING_SECONDS
        if plan.can_split_batches and not self.is_uneven and self._is_worth(seconds / count, least_seconds):
            starts = [0, *accumulate(map(int, mask or [True] * count))]

            def alone(index: int) -> Rows:
                start, stop, number = *starts[index : index + 2], numbers[index]
                columns = {name: one.slice(start, stop) for name, one in rows.columns.items()}
                returns = dict.fromkeys(rows.returns, number)
                return Rows(columns, stop - start, lambda _: number, {}, returns, rows.keeps_column_order)

            self._note_rows(table.to_batches(), numbers, rows, passed(), mask, [None] * count, alone, seconds)

    def _note_rows(
        self,
        batches: list[pa.RecordBatch],
        numbers: Sequence[int],
        rows: Rows,
        passed: frozenset[str],
        counts: Sequence[int] | None,
        shapes: Iterable[Hashable],
        alone: Callable[[int], Rows],
        seconds: float,
    ) -> None:
        scope, section, builder = self._scope(rows, passed), self._sections[False], self._builder
        signs = [None] if len(numbers) == 1 else self._signs(rows, passed, counts, shapes)
        kinds = len(set(signs))
        if kinds > FREE_PATTERNS + PATTERNS_A_SECOND * seconds:
            return

        def pattern_of(own: Rows, own_passed: frozenset[str], facts: Facts, index: int) -> int:
            count = 0 if not facts.count else MANY if self._plan.kind == "flat_map" else 1
            return self._pattern(section, scope, own, own_passed, facts, numbers[index], count)

        def pattern_alone(index: int) -> int:
            own_passed = passed_in(own := alone(index), builder)
            return pattern_of(own, own_passed, builder.facts_of(own.without(own_passed)), index)

        patterns: Any
        if kinds == 1:
            patterns = pattern_of(rows, passed, builder.latest, 0)
        else:
            firsts = dict(zip(reversed(signs), reversed(range(len(signs))), strict=True))
            found = {sign: pattern_alone(index) for sign, index in firsts.items()}
            patterns = [found[sign] for sign in signs]
        starts = [0, *accumulate(batch.num_rows for batch in batches)]
        keys = [
            keys_of_rows(batch, scope.read, numbers[start:stop], self._plan)
            for batch, (start, stop) in zip(batches, pairwise(starts), strict=True)
        ]
        self._enter(section, np.concatenate(keys), numbers, 1, patterns, seconds)

    def _signs(
        self, rows: Rows, passed: frozenset[str], counts: Sequence[int] | None, shapes: Iterable[Hashable]
    ) -> list[Hashable]:
        """One for each call."""
        if self._plan.kind == "filter":
            return list(counts or ())
        builder = self._builder
        by_column = (
            signs_of(column, builder.latest.fields[name], builder.rules.place(name), name in self._labelled)
            for name, column in rows.columns.items()
            if name not in passed
        )
        telling = [one for one in by_column if one is not None]
        signs: list[Hashable] = list(zip(shapes, *telling, strict=False) if telling else shapes)
        if counts is None:
            return signs
        return [tuple(dict.fromkeys(signs[start:stop])) for start, stop in pairwise([0, *accumulate(counts)])]

    def _scope(self, rows: Rows, passed: frozenset[str]) -> Scope:
        seen = self.seen
        usual = self._fields.keys() - self._builder.rules.removed if rows.keeps_column_order else set()
        self._named |= (self._builder.latest.fields.keys() - passed) | (usual ^ passed) | (read := self.read)
        self._named |= {key for key in list(seen.probed) if isinstance(key, str)}
        # These only grow, so their sizes tell them apart.
        if (sizes := (len(read), len(self._named), seen.lists)) not in self._scopes:
            self._scopes[sizes] = scope_of(read, self._named, seen.lists, self._builder.rules, self._plan)
        return self._scopes[sizes]

    def _pattern(
        self,
        section: _OpenSection,
        scope: Scope,
        rows: Rows,
        passed: frozenset[str],
        facts: Facts,
        row: int,
        count: int,
        kept: str = "",
    ) -> int:
        merges = rows.keeps_column_order
        fields = {
            name: Facts(count=facts.count, position=one.position) if name in passed else one
            for name, one in facts.fields.items()
            if name not in passed or not merges
        }
        facts = dataclasses.replace(facts, fields=fields)

        def make() -> Pattern:
            own = reduced(facts.shifted(-row), facts.count, count)
            own.position = (0, 0)
            named = tuple(name for name in scope.named if name in passed)
            return Pattern(scope, json.dumps(own.to_json()), named, merges, self._drew, kept)

        likeness = likeness_of(facts, facts.count, row, has_labels=not self._labelled.isdisjoint(fields))
        return section.number_of((id(scope), likeness, count, passed, merges, self._drew, kept), make)

    def _enter(
        self,
        section: _OpenSection,
        keys: Keys,
        numbers: Sequence[int],
        count: int,
        patterns: Any,
        seconds: float,
    ) -> None:
        answers = np.empty(len(keys), ANSWER)
        answers["key"], answers["count"], answers["pattern"] = keys, count, patterns
        answers["start"] = as_array(numbers)
        answers["born"] = answers["start"] + self._born_ns
        section.pieces.append(answers)
        section.seconds += seconds
        self.noted += len(answers)

    def carry_on(self, is_by_batch: bool, answers: Answers, patterns: dict[int, Pattern]) -> None:
        """Take in answers that came from other jobs, so that those can be deleted."""
        section, own = self._sections[is_by_batch], answers.copy()
        lots, places = np.unique(answers["pattern"], return_inverse=True)
        own["pattern"] = np.array(
            [
                section.number_of(patterns[lot], functools.partial(patterns.__getitem__, lot))
                for lot in lots.tolist()
            ],
            int,
        )[places]
        section.pieces.append(own)
        section.seconds += len(answers) * 2 * WORTH_NOTING_SECONDS
        self._notes_all = True

    def sections(self, start: int, counts: Callable[[], NDArray[Any]], calls: int) -> list[Section]:
        """`counts` gives the output rows of each input row from `start`, of which `calls` did not fail."""
        noted = {by_batch: one for by_batch, one in self._sections.items() if one.pieces}
        if self.is_uneven:
            noted.pop(False, None)
        # A first call, or one that had to wait for its turn, may look dear in a cheap function.
        is_dear = True in noted or any(one.seconds >= MIN_PAGE_SECONDS for one in noted.values())
        if not noted or not (is_dear or self._is_worth(self._seconds / max(self._calls, 1))):
            return []
        outputs_before, sections = np.concatenate([[0], np.cumsum(counts())]), []
        for is_by_batch, one in noted.items():
            answers = np.concatenate(one.pieces)
            answers = answers[np.argsort(answers["start"], kind="stable")]
            first, is_complete = answers["start"] - start, int(answers["count"].sum()) == calls
            answers["start"] = outputs_before[first]
            answers["count"] = outputs_before[first + answers["count"]] - outputs_before[first]
            sections.append(Section(is_by_batch, one.patterns, answers, one.seconds, is_complete))
        return sections
