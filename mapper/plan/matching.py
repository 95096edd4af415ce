"""Find the calls that earlier jobs have answered, by joining the input's keys with theirs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..compute.keys import KeyTask, only, scope_of
from ..compute.loans import NO_LOT, Lender
from ..compute.plan import Plan
from ..compute.rewriting import CheckTask
from ..errors import MapperError
from ..fs.interface import AnyPath
from ..results.answers import ANSWER, Answers, Book, Page, Pattern, Scope, books_of
from ..results.documents import Job
from ..results.layout import Layout
from ..results.needs import note_use
from ..results.segments import Segment
from ..sources.source import Indices, Source
from .freshness import Freshness, warn_of_doubts
from .held import former_in, held_in
from .kin import is_among
from .matches import KeyIndex, Matches
from .offers import Offers, Read, offers_in

KEYS_A_TASK, BYTES_A_TASK = 1 << 16, 64 << 20
JOINED_AT_ONCE = 1 << 14
HASHING_BYTES_A_ROW = 200
"""A key costs as much as reading this many."""
_NONE = np.empty(0, np.int64)

RunTasks = Callable[[Sequence[Any], Callable[[int, Any], None], int], None]
"""Takes tasks, what to do with each one's number and result, and the bytes that they read in all."""


@dataclasses.dataclass
class Matcher:
    source: Source
    job: Job
    plan: Plan
    own: Book
    committed: Sequence[Segment]
    gaps: Sequence[tuple[int, int]]
    cache_dir: Path
    freshness: Freshness
    run_tasks: RunTasks

    def __post_init__(self) -> None:
        self._rules = self.plan.rules(self.source.schema)
        self._books = books_of(self.cache_dir, self.job.basis.kin)
        self._damaged: set[str] = set()
        self._holding: dict[Scope, bool] = {}
        self._lenders: dict[Book, dict[str, tuple[AnyPath, Segment]]] = {}

    def matches(self) -> Matches | None:
        plan = self.plan
        by_row = not plan.batched or (plan.reuse == "rows" and plan.can_split_batches)
        ways = [is_by_batch for is_by_batch, is_open in ((False, by_row), (True, plan.batched)) if is_open]
        while True:
            found = filter(None, (self._join(offers_in(self._books, way, self._holds)) for way in ways))
            best = max(found, key=lambda one: one.rows_answered(0, self.source.rows), default=None)
            if best is None or self._are_whole({lot.lender for lot in best.lots.values()}):
                return best

    def _holds(self, scope: Scope) -> bool:
        if scope not in self._holding:
            self._holding[scope] = scope == scope_of(
                scope.read, scope.named, scope.lists, self._rules, self.plan
            )
        return self._holding[scope]

    def _join(self, offers: Offers) -> Matches | None:
        if not offers.is_worth_a_look(sum(stop - start for start, stop in self.gaps)):
            return None
        call_rows = self.plan.grid if offers.is_by_batch else 1
        matches = Matches(offers.is_by_batch, call_rows, np.zeros(-(-self.source.rows // call_rows), ANSWER))
        index_for = functools.lru_cache(maxsize=1)(functools.partial(self._index, matches))
        floors, in_use = self._floors(matches, offers, index_for), self._in_use(offers.is_by_batch)
        for read, books in offers.tokens.items():
            index, twins = index_for(read), _NONE
            for book, tokens in books.items():
                # A job may have been lent an answer by an earlier one, which still has it too.
                taken = []
                for answers, lender, patterns in self._wanted(book, tokens, read, offers, index, floors):
                    born = answers["born"]
                    answers = answers[
                        (born >= offers.oldest_ns) & ~is_among(born, in_use) & ~is_among(born, twins)
                    ]
                    matches.add_lots(answers, lender, patterns)
                    taken.append(index.serve(answers, floors))
                twins = np.sort(np.concatenate([twins, *taken])) if any(map(len, taken)) else twins
            del index
            index_for.cache_clear()
        matches.drop_unused_lots()
        return matches if matches.lots else None

    def _in_use(self, is_by_batch: bool) -> Indices:
        """When the answers that the job already has were born."""
        pages = filter(None, (self.own.page(segment.token) for segment in self.committed))
        sections = filter(None, (page.section(is_by_batch) for page in pages))
        return np.sort(np.concatenate([_NONE, *(section.answers["born"].copy() for section in sections)]))

    def _index(self, matches: Matches, read: Read) -> KeyIndex:
        source, unit, table = only(self.source, read), matches.call_rows, matches.table
        rows = min(KEYS_A_TASK * unit, BYTES_A_TASK * source.rows // max(source.size, 1))
        step = max(rows // unit, 1) * unit
        # Of a batch that is answered in part, the rest is no batch that another job has had.
        gaps = [
            (start + -start % unit, stop - stop % unit * (stop < source.rows)) for start, stop in self.gaps
        ]
        spans = [(one, min(one + step, stop)) for start, stop in gaps for one in range(start, stop, step)]
        spans = [(start, stop) for start, stop in spans if matches.rows_answered(start, stop) < stop - start]
        is_open = np.zeros(len(table), bool)

        def enter(number: int, keys: Any) -> None:
            own = slice(first := spans[number][0] // unit, first + len(keys))
            is_open[own] = table["pattern"][own] == NO_LOT
            table["key"][own][is_open[own]] = keys[is_open[own]]

        tasks = [
            KeyTask(start, source.window(start, stop), self.plan, matches.is_by_batch)
            for start, stop in spans
        ]
        self.run_tasks(
            tasks, enter, sum(task.source.size + task.source.rows * HASHING_BYTES_A_ROW for task in tasks)
        )
        return KeyIndex(table, np.flatnonzero(is_open))

    def _floors(
        self, matches: Matches, offers: Offers, index_for: Callable[[Read], KeyIndex]
    ) -> Indices | None:
        """For each call, when a `cache=False` last made it. No older answer serves it."""
        floors = None
        for read, books in offers.tokens.items():
            for book in (book for book in books if book.is_afresh and book != self._books[-1]):
                floors = np.zeros(len(matches.table), np.int64) if floors is None else floors
                pages = filter(None, map(book.page, books[book]))
                for section in filter(None, (page.section(offers.is_by_batch) for page in pages)):
                    calls = index_for(read).asking_for(section.answers)
                    floors[calls] = np.maximum(floors[calls], book.started_ns)
        return floors

    def _wanted(
        self,
        book: Book,
        tokens: list[str],
        read: Read,
        offers: Offers,
        index: KeyIndex,
        floors: Indices | None,
    ) -> Iterator[tuple[Answers, Lender, Sequence[Pattern]]]:
        """A job's folder is opened only once a page of it has an answer that is wanted."""
        for token in tokens:
            page = book.page(token) if index.left and token not in self._damaged else None
            if page is None or (section := page.section(offers.is_by_batch)) is None:
                continue
            suits = np.array([one.scope.read == read and self._suits(one, page) for one in section.patterns])
            lender = None
            for start in range(0, len(section.answers), JOINED_AT_ONCE):
                some = section.answers[start : start + JOINED_AT_ONCE]
                wanted = index.wanted(some[suits[some["pattern"]]], floors)
                if len(wanted) and (found := self._lenders_in(book).get(token)):
                    lender = lender or Lender(*found, frozenset(page.inputs), frozenset(page.embedded))
                    yield wanted, lender, section.patterns

    def _suits(self, pattern: Pattern, page: Page) -> bool:
        if pattern.drew and self.plan.reuse != "rows":
            return False
        has_embedded = not set(page.embedded).isdisjoint(set(pattern.scope.named) - set(pattern.passed))
        return self._holds(pattern.scope) and (self.plan.stands_alone or not has_embedded)

    def _lenders_in(self, book: Book) -> dict[str, tuple[AnyPath, Segment]]:
        """The job's segments that still hold, by token."""
        if book in self._lenders:
            return self._lenders[book]
        found = self._lenders[book] = {}
        with contextlib.suppress(OSError, MapperError):
            layout = Layout(cover[0]) if (cover := book.cover()) else None
            for held in (*held_in(layout), *former_in(layout)) if layout else ():
                if (held.job.basis.kin, held.job.basis.started_ns) == (self.job.basis.kin, book.started_ns):
                    findings = self.freshness.of(held.layout, held.job, held.segments)
                    warn_of_doubts(findings)
                    found |= {
                        one.token: (held.layout.root, one)
                        for one in held.segments
                        if one not in findings.stale
                    }
        return found

    def _are_whole(self, lenders: set[Lender]) -> bool:
        """Reads their files. A filter's answers are all on its pages."""
        files = [(one, part) for one in lenders for part in one.segment.files if self.plan.kind != "filter"]
        damaged = dict(enumerate(files))

        def enter(number: int, is_whole: bool) -> None:
            if is_whole:
                del damaged[number]

        self.run_tasks(
            [CheckTask(one.root, part) for one, part in files], enter, sum(one.size for _, one in files)
        )
        self._damaged.update(lender.segment.token for lender, _ in damaged.values())
        for root in {lender.root for lender in lenders}:
            note_use(str(root))
        return not damaged
