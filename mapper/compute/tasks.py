"""The task that maps a range of rows: it calls the function on those that no earlier job has answered."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mapper_workers.exceptions import PackedError
from mapper_workers.protocol import Context
from mapper_workers.shipping.secrecy import is_secret, may_be_secret

from ..errors import CorruptDataError, Failure, SchemaError
from ..results import reads
from ..results.answers import Page
from ..results.layout import Layout
from ..results.segments import Given
from ..results.writer import ShardWriter, Written
from ..sources.source import Indices, Source
from ..sources.views.rows import Selection
from ..values.facts import Facts
from ..values.kinds import has_media
from ..values.metadata import tagged_fields
from ..values.resolve import Conflict
from ..values.tables import TableBuilder, UnstorableRow
from .by_batch import BatchRunner
from .by_row import RowRunner
from .by_row_kinds import FilterRunner, FlatMapRunner
from .destination import Destination
from .keys import given_of
from .loans import Loan, spread
from .plan import Plan
from .relevance import describes_the_run
from .segment import LoanRefused, NotTheRowsFault, OpenSegment, RowFailed, Terms
from .strands import File, Loom, Numbers
from .watcher import Watcher

_ROW_RUNNERS: dict[str, type[RowRunner]] = {
    "map": RowRunner,
    "filter": FilterRunner,
    "flat_map": FlatMapRunner,
}


class TaskResult(NamedTuple):
    """Rows from the task's start up to `reached` are in `written`, whatever stopped it there."""

    reached: int
    written: Written = Written((), (), 0)
    facts: Facts = Facts()
    seconds: float = 0.0
    skipped: tuple[Failure, ...] = ()
    failure: Failure | None = None
    cause: PackedError | None = None
    schema_error: SchemaError | None = None
    reads: tuple[str, ...] = ()
    variables: Mapping[str, str | None] = {}
    given: Given | None = None
    page: bytes = b""
    refused_loan: bool = False


class MapTask(NamedTuple):
    start: int
    source: Source
    """The rows from `start` to the end of the range."""
    plan: Plan
    terms: Terms
    destination: Destination
    loan: Loan | None = None

    def run(self, context: Context) -> TaskResult:
        try:
            with self.destination.writer(self.start) as writer:
                return self._run(writer, context)
        except LoanRefused:
            return TaskResult(self.start, refused_loan=True)
        except Conflict as conflict:  # Between rows that were stored apart.
            return TaskResult(self.start, schema_error=SchemaError(str(conflict)))

    def _run(self, writer: ShardWriter, context: Context) -> TaskResult:
        if watcher := context.payload and context.payload.watcher:
            watcher.begin_task(context.cell)
        span = range(self.start, self.start + self.source.rows)
        todo: Numbers = self.loan.rows_to_run() + self.start if self.loan else span
        builder = TableBuilder(self.plan.rules(self.source.schema))
        splits = self.loan is not None and not self.loan.is_by_batch
        segment = OpenSegment(span, todo, self.plan, self.terms, builder, writer, context, splits)
        failure, schema_error = self._call_function(segment) if len(todo) else (None, None)
        writer.close()
        loan = self.loan and self.loan.up_to(segment.reached - self.start)

        @functools.cache
        def counts() -> Indices:
            own = segment.counts()
            if loan:
                loan.add_counts(own)
            return own

        written = self._woven(segment, writer, loan, counts) if segment.leaves_out_passed else writer.written
        given = self._given(segment, written, loan) if self.terms.hashes_input else None
        # Rows read from a file that changed meanwhile may be a mixture of old and new.
        self.source.check()
        return TaskResult(
            segment.reached,
            written,
            builder.facts,
            segment.seconds - context.warmup_seconds,
            tuple(segment.skipped),
            failure,
            None if segment.first_cause is None else context.pack_error(segment.first_cause),
            schema_error,
            *(self._dependencies(watcher, segment, context) if watcher else ((), {})),
            given=given,
            page=self._page(segment, loan, counts),
        )

    def _call_function(self, segment: OpenSegment) -> tuple[Failure | None, SchemaError | None]:
        source = Selection(self.source, np.asarray(segment.todo) - self.start) if self.loan else self.source
        # Reaching a row deep in a Parquet row group is set-up too: a worker that stays need not repeat it.
        source.locate(0)
        segment.context.warmup_seconds = segment.seconds
        runner = BatchRunner if self.plan.batched else _ROW_RUNNERS[self.plan.kind]
        try:
            try:
                runner(segment).run(source)
            except NotTheRowsFault as carrier:
                raise carrier.error from None
        except RowFailed as failed:
            cause, row = failed.cause, failed.failure.row
            return failed.failure, cause.for_user(row) if isinstance(cause, UnstorableRow) else None
        except SchemaError as error:
            return None, SchemaError(str(error))
        return None, None

    def _woven(
        self, segment: OpenSegment, writer: ShardWriter, loan: Loan | None, counts: Callable[[], Indices]
    ) -> Written:
        builder, layout, plan = segment.builder, Layout(self.destination.root), self.plan
        strands = [] if loan else list(segment.strands(range(segment.rows), layout))
        if not loan and not any(one.passed for one in strands):
            return writer.written
        is_one_each = self.plan.kind == "map" and not plan.batched and not segment.skipped
        rows = segment.reached - self.start
        origins: Numbers = range(rows) if is_one_each else np.repeat(np.arange(rows), counts())
        try:
            if loan:
                before, own = np.cumsum(counts()) - counts(), loan.rows_to_run()
                strands = list(segment.strands(spread(before[own], counts()[own]), layout))
                strands += loan.strands(before, builder.rules, has_files=plan.kind != "filter")
                builder.facts = builder.facts.merge(loan.facts(self.start, builder.rules))
                for lender in {lot.lender for lot in loan.lots.values()}:
                    reads.bring_in(
                        lender.segment.reads or (), Layout(lender.root), layout, self.destination.durable
                    )
            each = [one.passed for one in strands if len(one.at)] if plan.is_layered else []
            passed = frozenset.intersection(*each) if each else frozenset()
            loom = Loom(strands, origins, self.source, self.start, builder.rules, passed)
            builder.facts = builder.facts.merge(loom.facts_of_filling())

            def may_keep(file: File) -> bool:
                return plan.is_layered and layout.fs.can_link(file.path, layout.root)

            warn = segment.warn if segment.embeds else None
            return loom.weave(writer, builder.rules.schema(builder.facts), may_keep, warn)
        except (FileNotFoundError, PermissionError, CorruptDataError, SchemaError, pa.ArrowInvalid) as error:
            if not loan or isinstance(error, Conflict):
                raise
            raise LoanRefused from error

    def _given(self, segment: OpenSegment, written: Written, loan: Loan | None) -> Given:
        """Where chance had a say, only the very same input is to get the same rows."""
        notebook, patterns = segment.notebook, [lot.pattern for lot in loan.lots.values()] if loan else []
        columns = set(self.source.schema.names)
        if self.plan.reuse and not notebook.has_drawn and not any(one.drew for one in patterns):
            stored = columns.intersection(segment.builder.facts.fields).difference(written.passed)
            columns = stored.union(notebook.read, *(one.scope.read for one in patterns))
        return given_of(self.source.window(0, segment.reached - self.start), columns, self.plan)

    def _page(self, segment: OpenSegment, loan: Loan | None, counts: Callable[[], Indices]) -> bytes:
        notebook, builder = segment.notebook, segment.builder
        if loan and loan.lots:
            notebook.carry_on(
                loan.is_by_batch, loan.taken(self.start), {n: lot.pattern for n, lot in loan.lots.items()}
            )
        sections = notebook.sections(self.start, counts, segment.reached - self.start - len(segment.skipped))
        if not sections:
            return b""
        fields = tagged_fields(builder.rules.schema(builder.facts)) if segment.embeds else {}
        embedded = [name for name, field in fields.items() if has_media(field.type)]
        return Page(
            self.start, segment.reached, self.source.schema.names, embedded, notebook.is_uneven, sections
        ).to_bytes()

    def _dependencies(
        self, watcher: Watcher, segment: OpenSegment, context: Context
    ) -> tuple[tuple[str, ...], dict[str, str | None]]:
        layout, durable = Layout(self.destination.root), self.destination.durable
        rows_run = bisect.bisect_left(segment.todo, segment.reached)
        records = watcher.end_task(segment.reached, calls=math.ceil(rows_run / self.plan.grid))
        variables = {
            name: value for name, value in list(watcher.variables.items()) if not describes_the_run(name)
        }
        for name in list(filter(may_be_secret, variables)):
            del variables[name]
            if not is_secret(name) and not name.upper().endswith("KEY"):
                context.warn(
                    f"the function reads the variable {name}, which is taken for a secret by its name, so a change "
                    "to it would not be noticed. If it decides the values, read it outside the function."
                )
        return tuple(name for record in records for name in reads.store(record, layout, durable)), variables
