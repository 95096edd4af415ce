"""What `Pool.preview` returns, and its report."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import Failure
from ..messages import bytes_text, count_text, duration_text, printable
from .cells import cell_text
from .dataset import Dataset
from .sheet import aligned, without_formulas

SHOWN_FAILURES = 3
MAX_FAILURE_CHARS = 100


class Printout(NamedTuple):
    """Its texts are printable."""

    name: str
    tried: int
    total: int
    is_time_a_ceiling: bool
    compared: str
    """With what, if anything."""
    headings: Sequence[str]
    lines: Sequence[Sequence[str]]


@dataclass(frozen=True, repr=False)
class Preview:
    """A function's results on a sample. The full job does not run these rows again."""

    rows: Dataset
    """What the sample gave, in input order."""
    failures: list[Failure]
    """The rows that failed. The full job tries them again."""
    changed: int | None
    """How many rows differ from the last stored version of the function, if there is one."""
    seconds: float
    """How long the full job would now take."""
    bytes: int
    """How much it would write."""
    _report: Printout = field(compare=False)

    def _summary(self) -> list[str]:
        report, failed = self._report, len(self.failures)
        time = f"about {duration_text(self.seconds)}"
        if report.is_time_a_ceiling:
            time = f"{time} at the very most (the calls are too quick to time)"
        lines = [
            f"Preview of {report.name}: {report.tried:,} of {count_text(report.total, 'row')}"
            + f", {failed:,} failed" * bool(failed),
            f"Full job: {time}, and about {bytes_text(self.bytes)}",
        ]
        return (
            [*lines, f"Changed: {self.changed:,} of {report.compared}"] if self.changed is not None else lines
        )

    def _failure_lines(self) -> list[str]:
        shown, rest = self.failures[:SHOWN_FAILURES], self.failures[SHOWN_FAILURES:]
        lines = [
            f"Row {one.row} failed: {cell_text(printable(one.message), MAX_FAILURE_CHARS)}" for one in shown
        ]
        return lines + [f"... and {len(rest):,} more in .failures"] * bool(rest)

    def __repr__(self) -> str:
        table = [self._report.headings, *self._report.lines] if self._report.lines else []
        return "\n".join([*self._summary(), *aligned(table), *self._failure_lines()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", line) for line in self._report.lines)
        table = (
            f"<table><thead>{row('th', self._report.headings)}</thead><tbody>{body}</tbody></table>"
            * bool(body)
        )
        above, below = (
            "<br>".join(map(html.escape, lines)) for lines in (self._summary(), self._failure_lines())
        )
        return without_formulas(f"<p>{above}</p>{table}<p>{below}</p>")
