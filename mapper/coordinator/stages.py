"""The stages that call no function: rewriting segments, and chores."""

from collections.abc import Callable, Sequence
from typing import Any

from ..compute.plan import Plan
from ..compute.rewriting import RewriteTask, Rewritten
from ..errors import SchemaError
from ..results.answers import Book
from ..results.records import Record
from .committer import Commit
from .joins import enter_rewritten
from .ledger import Ledger
from .loop import Stage
from .scheduler import Policy, Run, Scheduler, Span, SpanLost, TaskEnded


class RewriteStage(Stage):
    """Counts groups of segments, each of which becomes one. What does not convert is dropped, to run again."""

    def __init__(
        self,
        doing: str,
        groups: Sequence[Sequence[Record]],
        task_for: Callable[[Sequence[Record]], RewriteTask],
        workers: int,
        ledger: Ledger,
        book: Book,
    ) -> None:
        self.scheduler = Scheduler([Span(0, len(groups))], Policy(workers, Plan(), shard_size=1))
        self.refusals: list[SchemaError] = []
        self._doing, self._groups, self._task_for, self._ledger, self._book = (
            doing,
            groups,
            task_for,
            ledger,
            book,
        )
        self._indices = {one.segment: index for index, group in enumerate(groups) for one in group}

    @property
    def doing(self) -> str:
        return f"{self._doing} {self.scheduler.done_rows:,}/{len(self._groups):,}"

    def task(self, run: Run) -> RewriteTask:
        return self._task_for(self._groups[run.span.start])

    def accept(self, task_id: int, span: Span, result: Rewritten | SchemaError | list[int]) -> TaskEnded:
        records = self._groups[span.start]
        if isinstance(result, Rewritten):
            enter_rewritten(records, result, self._ledger, self._book)
            return TaskEnded(task_id, span.stop)
        for record in map(records.__getitem__, result) if isinstance(result, list) else records:
            self._ledger.drop(record.segment)
        # Another job's values may have been widened in a way that cannot be undone.
        if isinstance(result, SchemaError) and not any(one.segment.reused for one in records):
            self.refusals.append(result)
        return TaskEnded(task_id, span.stop)

    def lost(self, commit: Commit) -> SpanLost:
        index = self._indices[commit.replaces[0].segment]
        return SpanLost(Span(index, index + 1))


class ChoreStage(Stage):
    """Counts tasks, whose results are not segments."""

    def __init__(
        self, doing: str, tasks: Sequence[Any], enter: Callable[[int, Any], None], workers: int
    ) -> None:
        self.scheduler = Scheduler([Span(0, len(tasks))], Policy(workers, Plan(), shard_size=1))
        self._doing, self._tasks, self._enter = doing, tasks, enter

    @property
    def doing(self) -> str:
        return f"{self._doing} {self.scheduler.done_rows:,}/{len(self._tasks):,}"

    def task(self, run: Run) -> Any:
        return self._tasks[run.span.start]

    def accept(self, task_id: int, span: Span, result: Any) -> TaskEnded:
        self._enter(span.start, result)
        return TaskEnded(task_id, span.stop)

    def lost(self, commit: Commit) -> SpanLost:
        raise AssertionError("a chore commits nothing")
