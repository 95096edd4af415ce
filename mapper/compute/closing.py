"""Close a task's open segment: weave in what other jobs lend, and gather what the coordinator records of it."""

import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mapper_workers.exceptions import PackedError
from mapper_workers.shipping.secrecy import is_secret, may_be_secret

from ..errors import CorruptDataError, Failure, SchemaError, Unmatched
from ..results import reads
from ..results.answers import Page
from ..results.layout import Layout
from ..results.segments import Cost, Given, RowRun
from ..results.writer import Written
from ..sources.source import Indices, Source, as_array
from ..values.facts import Facts
from ..values.kinds import has_media
from ..values.metadata import tagged_fields
from ..values.resolve import Conflict
from ..values.tables import UnstorableRow
from .destination import Destination
from .keys import given_of
from .loans import Loan, spread
from .relevance import describes_the_run
from .segment import LoanRefused, OpenSegment
from .strands import File, Loom, Numbers


class Closed(NamedTuple):
    """A segment, before it is committed."""

    start: int
    stop: int
    written: Written
    facts: Facts
    runs: tuple[RowRun, ...]
    missing: int
    reads: tuple[str, ...]
    variables: Mapping[str, str | None]
    given: Given | None
    page: bytes
    cost: Cost | None


class Delivery(NamedTuple):
    """What a task hands in, as it goes and at its end."""

    closed: Closed | None = None
    failures: tuple[Failure, ...] = ()
    cause: PackedError | None = None
    """Of the first."""
    schema_error: SchemaError | None = None
    is_piece: bool = False
    """Whether it is likely to be small, and to be joined with its neighbours."""
    call_seconds: float = 0.0
    """How long one of its calls may take."""


class Closer:
    def __init__(self, start: int, source: Source, segment: OpenSegment, destination: Destination) -> None:
        """`source` has the task's rows, from `start`."""
        self._start, self._source, self._segment, self._destination = start, source, segment, destination
        self._plan, self._context = segment.plan, segment.context
        self._layout = Layout(destination.root)
        self._watcher = self._context.payload and self._context.payload.watcher
        self._records: list[tuple[float, tuple[str, ...]]] = []
        """Of the files that were read in each stretch of time, with its end."""
        self._at_start: tuple[str, ...] = ()
        self._is_open = False
        if self._watcher:
            self._watcher.begin(self._context.cell)

    def begin(self, start: int) -> None:
        self._segment.begin(start, self._destination.open(start))
        self._is_open = True

    def discard(self) -> None:
        """What has not been handed in."""
        if self._is_open:
            self._segment.writer.discard()

    def note_reads(self, calls: int, reached: float = math.inf, begins_again: bool = True) -> None:
        """Record the files that have been read since the last time."""
        if self._watcher:
            self._at_start, own = (
                reads.store(record, self._layout, self._destination.durable)
                for record in self._watcher.records(reached, calls, begins_again)
            )
            self._records.append((time.monotonic(), own))

    def forget_reads(self, before: float) -> None:
        self._records = [one for one in self._records if one[0] >= before]

    def close(
        self, rows: Numbers, loan: Loan | None = None, began_at: float = 0.0, is_cold: bool = False
    ) -> Delivery:
        """`rows` are the input's that it answers or skips, lent ones too. None of its calls began before `began_at`."""
        segment = self._segment
        for name in self._context.newly_changed() if self._plan.as_datasets else ():
            raise Unmatched(f"the function changes {name!r}, which it captured")
        closed = self._closed(rows, loan, began_at, is_cold) if len(rows) else None
        if not closed:
            self.discard()
        self._is_open = False
        cause, is_raised = segment.first_cause, self._plan.on_error == "raise"
        return Delivery(
            closed,
            tuple(segment.failed),
            None if cause is None else self._context.pack_error(cause),
            cause.for_user(segment.failed[0].row) if isinstance(cause, UnstorableRow) and is_raised else None,
            call_seconds=(segment.call_seconds - segment.waited_seconds) / max(segment.calls, 1),
        )

    def _closed(self, rows: Numbers, loan: Loan | None, began_at: float, is_cold: bool) -> Closed:
        segment, start, end = self._segment, self._segment.start, int(rows[-1]) + 1
        stop = min(end + -end % self._plan.grid, self._start + self._source.rows)
        source, missing = (
            self._source.window(start - self._start, stop - self._start),
            stop - start - len(rows),
        )
        loan = loan and loan.between(start - self._start, stop - self._start)
        segment.writer.close()

        @functools.cache
        def counts() -> Indices:
            own = segment.counts(stop)
            if loan:
                loan.add_counts(own)
            return own

        has_holes = bool(missing or segment.skipped)
        written = self._woven(source, loan, counts, has_holes)
        given = self._given(source, written, loan) if segment.terms.hashes_input else None
        # Rows read from a file that changed meanwhile may be a mixture of old and new.
        source.check()
        self._destination.finish(segment.writer)
        own_reads = (name for ended_at, names in self._records if ended_at >= began_at for name in names)
        seconds = max(segment.call_seconds - segment.waited_seconds, 0.0)
        return Closed(
            start,
            stop,
            written,
            segment.builder.facts,
            self._runs(rows, counts()) if has_holes else (),
            missing,
            tuple(dict.fromkeys([*self._at_start, *own_reads])),
            self._variables(),
            given,
            self._page(loan, counts, len(rows), start if missing else stop),
            Cost(seconds, self._context.payload.seconds if is_cold else None)
            if self._plan.is_trial
            else None,
        )

    def _runs(self, rows: Numbers, counts: Indices) -> tuple[RowRun, ...]:
        segment = self._segment
        is_answered = np.zeros(len(counts) + 2, bool)
        is_answered[as_array(rows) - segment.start + 1] = True
        is_answered[[one.row - segment.start + 1 for one in segment.skipped]] = False
        edges = np.flatnonzero(np.diff(is_answered)).reshape(-1, 2)
        outputs = np.diff(np.concatenate([[0], np.cumsum(counts)])[edges])
        return tuple(map(tuple, np.hstack([edges, outputs]).tolist()))

    def _woven(
        self, source: Source, loan: Loan | None, counts: Callable[[], Indices], has_holes: bool
    ) -> Written:
        segment, layout, plan = self._segment, self._layout, self._plan
        builder, writer = segment.builder, segment.writer
        strands = list(segment.strands(range(segment.rows), layout)) if segment.leaves_out_passed else []
        if not loan and not any(one.passed for one in strands):
            return writer.written
        is_one_each = plan.kind == "map" and not plan.batched and not has_holes
        origins: Numbers = range(source.rows) if is_one_each else np.repeat(np.arange(source.rows), counts())
        try:
            if loan:
                before, own = np.cumsum(counts()) - counts(), loan.rows_to_run()
                strands = list(segment.strands(spread(before[own], counts()[own]), layout))
                strands += loan.strands(before, builder.rules, has_files=plan.kind != "filter")
                builder.facts = builder.facts.merge(loan.facts(segment.start, builder.rules))
                for lender in {lot.lender for lot in loan.lots.values()}:
                    reads.bring_in(
                        lender.segment.reads or (), Layout(lender.root), layout, self._destination.durable
                    )
            each = [one.passed for one in strands if len(one.at)] if plan.is_layered else []
            passed = frozenset.intersection(*each) if each else frozenset()
            loom = Loom(strands, origins, source, segment.start, builder.rules, passed)
            builder.facts = builder.facts.merge(loom.facts_of_filling())

            def may_keep(file: File) -> bool:
                return plan.is_layered and layout.fs.can_link(file.path, layout.root)

            warn = segment.warn if segment.embeds else None
            return loom.weave(writer, builder.rules.schema(builder.facts), may_keep, warn)
        except (FileNotFoundError, PermissionError, CorruptDataError, SchemaError, pa.ArrowInvalid) as error:
            if not loan or isinstance(error, Conflict):
                raise
            raise LoanRefused from error

    def _given(self, source: Source, written: Written, loan: Loan | None) -> Given:
        """Where chance had a say, only the very same input is to get the same rows."""
        segment = self._segment
        notebook, patterns = segment.notebook, [lot.pattern for lot in loan.lots.values()] if loan else []
        columns = set(source.schema.names)
        if self._plan.reuse and not notebook.has_drawn and not any(one.drew for one in patterns):
            stored = columns.intersection(segment.builder.facts.fields).difference(written.passed)
            columns = stored.union(notebook.read, *(one.scope.read for one in patterns))
        return given_of(source, columns, self._plan)

    def _page(self, loan: Loan | None, counts: Callable[[], Indices], rows: int, stop: int) -> bytes:
        segment = self._segment
        notebook, builder, start = segment.notebook, segment.builder, segment.start
        if loan and loan.lots:
            notebook.carry_on(
                loan.is_by_batch, loan.taken(start), {n: lot.pattern for n, lot in loan.lots.items()}
            )
        if not (sections := notebook.sections(start, counts, rows - len(segment.skipped))):
            return b""
        fields = tagged_fields(builder.rules.schema(builder.facts)) if segment.embeds else {}
        embedded = [name for name, field in fields.items() if has_media(field.type)]
        return Page(start, stop, self._source.schema.names, embedded, notebook.is_uneven, sections).to_bytes()

    def _variables(self) -> dict[str, str | None]:
        seen = list(self._watcher.variables.items()) if self._watcher else []
        variables = {name: value for name, value in seen if not describes_the_run(name)}
        for name in list(filter(may_be_secret, variables)):
            del variables[name]
            if not is_secret(name) and not name.upper().endswith("KEY"):
                self._segment.warn(
                    f"the function reads the variable {name}, which is taken for a secret by its name, so a change "
                    "to it would not be noticed. If it decides the values, read it outside the function."
                )
        return variables
