"""Which answer serves each call of a job, and the join that finds it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..compute.loans import NO_LOT, Lender, Loan, Lot, spread
from ..results.answers import Answers, Pattern
from ..sources.source import Indices

LOAN_BYTES, LOAN_ROWS = 256 << 20, 1 << 16
"""The most that one task takes from other jobs, since it cannot stop half way."""


@dataclasses.dataclass
class Matches:
    is_by_batch: bool
    call_rows: int
    table: Answers
    """A line for each call of the job. `pattern` is the number of a lot."""
    lots: dict[int, Lot] = dataclasses.field(default_factory=dict)

    def _lines(self, start: int, stop: int) -> Answers:
        return self.table[start // self.call_rows : -(-stop // self.call_rows)]

    def add_lots(self, answers: Answers, lender: Lender, patterns: Sequence[Pattern]) -> None:
        """In the answers, put the lots' numbers in the place of their page's own."""
        own, places = np.unique(answers["pattern"], return_inverse=True)
        first = len(self.lots) + 1
        self.lots.update(
            {first + index: Lot(lender, patterns[one]) for index, one in enumerate(own.tolist())}
        )
        answers["pattern"] = first + places

    def drop_unused_lots(self) -> None:
        used = set(np.unique(self.table["pattern"]).tolist())
        self.lots = {number: lot for number, lot in self.lots.items() if number in used}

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
        inputs = max(sum(one.stop - one.start for one in segments), 1)
        row_bytes = sum(one.size for one in segments) / inputs + passed_row_bytes
        outputs = sum(one.rows for one in segments) / inputs
        rows = int(min(LOAN_BYTES / max(row_bytes, 1), LOAN_ROWS / max(outputs, 1)))
        step = max(rows // grid, 1) * grid
        return list(range(step, len(self.table) * self.call_rows, step))


class KeyIndex:
    """The calls that are still to be answered, in the order of their keys."""

    def __init__(self, table: Answers, calls: Indices) -> None:
        self._table = table
        highs = table["key"][calls, 0]
        order = np.argsort(highs, kind="stable")
        self._highs = highs[order]
        del highs
        self.calls = calls[order]
        del order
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
