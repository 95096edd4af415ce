"""Find the calls that earlier jobs have answered, by joining the input's keys with theirs."""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..compute.keys import KeyTask, only, scope_of
from ..compute.loans import NO_LOT, Lender, Loan, Lot, spread
from ..compute.plan import Plan
from ..compute.rewriting import CheckTask
from ..errors import MapperError
from ..results.answers import ANSWER, Answers, Book, Page, Pattern, Scope, Section, books_of
from ..results.documents import Job
from ..results.layout import Layout
from ..results.needs import note_use
from ..results.segments import Segment
from ..sources.source import Indices, Source
from ..values.metadata import tagged_fields
from .freshness import Freshness, warn_of_doubts
from .held import former_in, held_in
from .kin import has_every_call, is_among

MAX_READ_SETS = 8
"""Each costs a pass over the input."""
LOOKUP_SECONDS = 1e-6
CHEAP_SECONDS = 20e-6
"""Both a row."""
KEYS_A_TASK, BYTES_A_TASK = 1 << 16, 64 << 20
JOINED_AT_ONCE = 1 << 14
LOAN_BYTES, LOAN_ROWS = 256 << 20, 1 << 20
"""The most that one task takes from other jobs, since it cannot stop half way."""

RunTasks = Callable[[Sequence[Any], Callable[[int, Any], None], int], None]
"""Takes tasks, what to do with each one's number and result, and the bytes that they read in all."""


@dataclasses.dataclass
class Matches:
    is_by_batch: bool
    call_rows: int
    table: Answers
    """A line for each call of the job. `pattern` is the number of a lot."""
    lots: dict[int, Lot] = dataclasses.field(default_factory=dict)

    def _lines(self, start: int, stop: int) -> Answers:
        return self.table[start // self.call_rows : -(-stop // self.call_rows)]

    def loan(self, start: int, stop: int) -> Loan | None:
        lines = self._lines(start, stop)
        lots = {
            number: self.lots[number] for number in np.unique(lines["pattern"]).tolist() if number != NO_LOT
        }
        return Loan(self.is_by_batch, self.call_rows, stop - start, lines, lots) if lots else None

    def rows_answered(self, start: int, stop: int) -> int:
        answered = self._lines(start, stop)["pattern"] != NO_LOT
        beyond = -stop % self.call_rows if answered[-1:].any() else 0
        return int(np.count_nonzero(answered)) * self.call_rows - beyond

    def forget(self, start: int, stop: int) -> None:
        self._lines(start, stop)["pattern"] = NO_LOT

    def edges(self, grid: int, passed_row_bytes: float) -> list[int]:
        """Rows that no task may cross. `passed_row_bytes` are those that it copies from the input."""
        segments = [lot.lender.segment for lot in self.lots.values()]
        row_bytes = sum(one.size for one in segments) / max(sum(one.stop - one.start for one in segments), 1)
        outputs = sum(one.rows for one in segments) / max(sum(one.stop - one.start for one in segments), 1)
        rows = int(min(LOAN_BYTES / max(row_bytes + passed_row_bytes, 1), LOAN_ROWS / max(outputs, 1)))
        step = max(rows // grid, 1) * grid
        return list(range(step, len(self.table) * self.call_rows, step))


class _Offer(NamedTuple):
    """The pages that have answers under one set of read columns."""

    tokens: dict[Book, list[str]]
    seconds: list[float]
    calls: list[int]


class _Index:
    """The calls that are still to be answered, in the order of their keys."""

    def __init__(self, table: Answers, calls: Indices) -> None:
        self._table = table
        highs = table["key"][calls, 0]
        order = np.argsort(highs, kind="stable")
        self._highs = highs[order]
        del highs
        self.calls = calls[order]
        self._served = np.zeros(len(calls), np.uint32)
        """At the first of the calls that share a key: how many of them have been answered."""
        self.left = len(calls)

    def _runs(self, answers: Answers) -> tuple[Indices, Indices]:
        highs = answers["key"][:, 0]
        return np.searchsorted(self._highs, highs), np.searchsorted(self._highs, highs, side="right")

    def asking_for(self, answers: Answers) -> Indices:
        """The calls that have one of these keys."""
        first, last = self._runs(answers[np.unique(answers["key"][:, 0], return_index=True)[1]])
        return self.calls[spread(first, last - first)]

    def wanted(self, answers: Answers, floors: Indices | None) -> Answers:
        first, last = self._runs(answers)
        first = np.minimum(first, len(self.calls) - 1)
        is_wanted = (self._highs[first] == answers["key"][:, 0]) & (first + self._served[first] < last)
        if floors is not None:
            is_wanted &= answers["born"] >= floors[self.calls[first]]
        wanted: Answers = answers[is_wanted]
        return wanted

    def serve(self, answers: Answers, floors: Indices | None) -> Indices:
        """Each answer serves one call. Returns when those were born that another call could still ask for."""
        answers = answers[np.argsort(answers["key"][:, 0], kind="stable")]
        first, last = self._runs(answers)
        places = first + self._served[first] + np.arange(len(answers)) - np.searchsorted(first, first)
        fits = places < last
        np.add.at(self._served, first[fits], 1)
        self.left -= int(fits.sum())
        answers, calls, has_twins = answers[fits], self.calls[places[fits]], (last - first)[fits] > 1
        is_right = self._table["key"][calls, 1] == answers["key"][:, 1]
        if floors is not None:
            is_right &= answers["born"] >= floors[calls]
        self._table[calls[is_right]] = answers[is_right]
        return answers["born"][has_twins]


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
        self._fields = tagged_fields(self.source.schema)
        self._books = books_of(self.cache_dir, self.job.basis.kin)
        self._damaged: set[str] = set()
        self._holding: dict[Scope, bool] = {}
        self._lenders: dict[Book, dict[str, tuple[Any, Segment]]] = {}

    def matches(self) -> Matches | None:
        plan = self.plan
        ways = [False] * (not plan.batched or (plan.reuse == "rows" and plan.can_split_batches)) + [
            True
        ] * plan.batched
        while True:
            found = [one for way in ways if (one := self._matches(way))]
            best = max(found, key=lambda one: one.rows_answered(0, self.source.rows), default=None)
            if best is None or self._are_whole({lot.lender for lot in best.lots.values()}):
                return best

    def _holds(self, scope: Scope) -> bool:
        if scope not in self._holding:
            self._holding[scope] = scope == scope_of(
                scope.read, scope.named, scope.lists, self._fields, self.plan
            )
        return self._holding[scope]

    def _sections(self, page: Page, is_by_batch: bool) -> Iterator[Section]:
        return (section for section in page.sections if section.is_by_batch == is_by_batch)

    def _offers(self, is_by_batch: bool) -> tuple[dict[tuple[str, ...], _Offer], int]:
        """Newest first; and the time before which no answer holds, since it is not known which were replaced."""
        offers: dict[tuple[str, ...], _Offer] = defaultdict(lambda: _Offer({}, [], []))
        for book in self._books:
            outlines, own = [], defaultdict(list)
            for token, page in book.pages():
                for section in self._sections(page, is_by_batch):
                    for read in {one.scope.read for one in section.patterns if self._holds(one.scope)}:
                        own[read].append((token, section.seconds, len(section.answers)))
                sections = [one._replace(patterns=[], answers=np.empty(0, ANSWER)) for one in page.sections]
                outlines.append(page._replace(sections=sections, inputs=[]))
            is_usable = is_by_batch or not any(page.is_uneven for page in outlines)
            for read, entries in own.items() if is_usable else ():
                if read in offers or len(offers) < MAX_READ_SETS:
                    tokens, seconds, calls = map(list, zip(*entries, strict=True))
                    offers[read].tokens[book] = tokens
                    offers[read].seconds.extend(seconds)
                    offers[read].calls.extend(calls)
            is_listed = is_usable and own.keys() <= offers.keys()
            if book.is_afresh and not (is_listed and has_every_call(book, outlines, is_by_batch)):
                return offers, book.started_ns
        return offers, 0

    def _matches(self, is_by_batch: bool) -> Matches | None:
        offers, oldest_ns = self._offers(is_by_batch)
        rows = sum(stop - start for start, stop in self.gaps)
        seconds, calls = (
            sum(sum(getattr(one, name)) for one in offers.values()) for name in ("seconds", "calls")
        )
        if not offers or seconds < min(rows * LOOKUP_SECONDS, calls * CHEAP_SECONDS):
            return None
        call_rows = self.plan.grid if is_by_batch else 1
        matches = Matches(is_by_batch, call_rows, np.zeros(-(-self.source.rows // call_rows), ANSWER))
        index_for = functools.lru_cache(maxsize=1)(functools.partial(self._index, matches))
        floors = self._floors(matches, offers, index_for)
        pages = filter(None, (self.own.page(segment.token) for segment in self.committed))
        own = [
            section.answers["born"].copy() for page in pages for section in self._sections(page, is_by_batch)
        ]
        in_use = np.sort(np.concatenate([np.empty(0, np.int64), *own]))
        for read, offer in offers.items():
            index, twins = index_for(read), np.empty(0, np.int64)
            for book, tokens in offer.tokens.items():
                taken = [twins]
                for token in itertools.takewhile(lambda _, index=index: index.left, tokens):  # type: ignore[misc]
                    for answers, lots in self._candidates(book, token, read, is_by_batch, index, floors):
                        born = answers["born"]
                        answers = answers[
                            (born >= oldest_ns) & ~is_among(born, in_use) & ~is_among(born, twins)
                        ]
                        self._number(answers, lots, matches)
                        taken.append(index.serve(answers, floors))
                twins = np.sort(np.concatenate(taken)) if any(map(len, taken[1:])) else twins
            del index
            index_for.cache_clear()
        used = set(np.unique(matches.table["pattern"]).tolist())
        matches.lots = {number: lot for number, lot in matches.lots.items() if number in used}
        return matches if matches.lots else None

    @staticmethod
    def _number(answers: Answers, lots: Callable[[int], Lot], matches: Matches) -> None:
        """Put lots' numbers in the place of a page's own patterns."""
        patterns, places = np.unique(answers["pattern"], return_inverse=True)
        first = len(matches.lots) + 1
        matches.lots.update({first + number: lots(one) for number, one in enumerate(patterns.tolist())})
        answers["pattern"] = first + places

    def _index(self, matches: Matches, read: tuple[str, ...]) -> _Index:
        source, unit, table = only(self.source, read), matches.call_rows, matches.table
        rows = min(KEYS_A_TASK * unit, BYTES_A_TASK * source.rows // max(source.size, 1))
        step = max(rows // unit, 1) * unit
        spans = [
            (one, min(one + step, stop)) for start, stop in self.gaps for one in range(start, stop, step)
        ]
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
        self.run_tasks(tasks, enter, sum(task.source.size + task.source.rows * 200 for task in tasks))
        return _Index(table, np.flatnonzero(is_open))

    def _floors(
        self,
        matches: Matches,
        offers: dict[tuple[str, ...], _Offer],
        index_for: Callable[[tuple[str, ...]], _Index],
    ) -> Indices | None:
        """For each call, when a `cache=False` last made it. No older answer serves it."""
        floors = None
        for read, offer in offers.items():
            for book in (book for book in offer.tokens if book.is_afresh and book != self._books[-1]):
                floors = np.zeros(len(matches.table), np.int64) if floors is None else floors
                for page in filter(None, map(book.page, offer.tokens[book])):
                    for section in self._sections(page, matches.is_by_batch):
                        calls = index_for(read).asking_for(section.answers)
                        floors[calls] = np.maximum(floors[calls], book.started_ns)
        return floors

    def _candidates(
        self,
        book: Book,
        token: str,
        read: tuple[str, ...],
        is_by_batch: bool,
        index: _Index,
        floors: Indices | None,
    ) -> Iterator[tuple[Answers, Callable[[int], Lot]]]:
        """A job's folder is opened only once its page has an answer that is wanted."""
        if token in self._damaged or (page := book.page(token)) is None:
            return
        for section in self._sections(page, is_by_batch):
            suits = np.array([one.scope.read == read and self._suits(one, page) for one in section.patterns])
            lender = None
            for start in range(0, len(section.answers), JOINED_AT_ONCE):
                some = section.answers[start : start + JOINED_AT_ONCE]
                if len(wanted := index.wanted(some[suits[some["pattern"]]], floors)):
                    if (found := self._lenders_in(book).get(token)) is None:
                        return
                    lender = lender or Lender(*found, frozenset(page.inputs), frozenset(page.embedded))
                    yield wanted, functools.partial(_lot, lender, section.patterns)

    def _suits(self, pattern: Pattern, page: Page) -> bool:
        if pattern.drew and self.plan.reuse != "rows":
            return False
        has_embedded = not set(page.embedded).isdisjoint(set(pattern.scope.named) - set(pattern.passed))
        return self._holds(pattern.scope) and (self.plan.stands_alone or not has_embedded)

    def _lenders_in(self, book: Book) -> dict[str, tuple[Any, Segment]]:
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


def _lot(lender: Lender, patterns: Sequence[Pattern], number: int) -> Lot:
    return Lot(lender, patterns[number])
