"""The workers of one job, which it sends through one stage after another."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from mapper_workers.inline import InlineExecutor
from mapper_workers.protocol import Executor
from mapper_workers.relay import Replayer
from mapper_workers.scratch import private_file

from ..compute.calling import Prepared, prepare
from ..compute.plan import Plan
from ..errors import OutputError
from ..plan.function import Function
from ..progress.meter import Meter
from ..results.documents import StoredJob
from ..results.layout import Layout
from ..results.segments import feed
from ..sources.source import Source
from ..warning import warn
from .backends import Assignment
from .interrupts import StopRequest, deferring_ctrl_c
from .ledger import Ledger
from .loop import Coordinator, Stage
from .runtime import Runtime
from .stages import ChoreStage

LIGHT_BYTES = 32 << 20
"""Work on less is done here sooner than a worker could start."""


@dataclasses.dataclass
class Crew:
    source: Source
    stored: StoredJob
    plan: Plan
    layout: Layout
    ledger: Ledger
    runtime: Runtime
    meter: Meter
    stop: StopRequest
    function: Function | None
    shipped_classes: tuple[type, ...]

    def __post_init__(self) -> None:
        self.replayer = Replayer(self.meter.display.make_way, self.shipped_classes, warn)

    def run(self, stage: Stage) -> None:
        if stage.scheduler.is_over:
            return

        def tick() -> bool:
            if self.meter.is_due():
                self._report(stage, executor)
            return self.stop.reason is not None

        with contextlib.ExitStack() as stack:
            executor = stack.enter_context(contextlib.closing(self._executor(stage, stack, tick)))
            Coordinator(stage, executor, self.ledger, self.layout.root, self.stop, self.shipped_classes).run(
                tick
            )

    def do(self, doing: str, tasks: Sequence[Any], enter: Callable[[int, Any], None], size: int) -> None:
        """Run tasks that call no function, and read about `size` bytes in all."""
        if size < LIGHT_BYTES:
            for number, task in enumerate(tasks):
                self.stop.raise_if_set()
                enter(number, task.run(None))
            return
        self.run(stage := ChoreStage(doing, tasks, enter, self.runtime.backend.workers))
        for failure in stage.scheduler.failures:
            raise OutputError(
                f"a worker failed while {doing} for {self.layout.root}: {failure.message}. "
                "Run the same call again; finished shards are kept."
            )

    def _executor(self, stage: Stage, stack: contextlib.ExitStack, tick: Callable[[], bool]) -> Executor:
        layout = self.layout
        # A stored function never runs inline: rebuilding it would overwrite the caller's own modules.
        if not self.runtime.config.workers and (function := self.function):

            def prepare_here() -> Prepared:
                prepared = prepare(lambda: function.payload, self.plan.is_watched, function.module_files)
                if prepared.watcher:
                    stack.callback(prepared.watcher.close)
                return prepared

            return InlineExecutor(
                prepare_here if stage.calls_function else lambda: None, tick, self.replayer.warn
            )
        path = str(layout.function) if stage.calls_function else None
        if path and not layout.fs.can_map:  # Fetched once, and not by every worker.
            path = stack.enter_context(private_file(lambda file: feed(file.write, layout.function)))
        stack.enter_context(deferring_ctrl_c(self.stop))
        spec = self.runtime.worker_spec(self.stored, path, self.plan, self.function)
        most_tasks, say = stage.scheduler.most_tasks, self.meter.say
        return self.runtime.backend.executor(
            Assignment(spec, self.stored, self.source, layout, most_tasks, self.replayer.hear, say)
        )

    def _report(self, stage: Stage, executor: Executor) -> None:
        statuses = executor.statuses().values()
        rows = self.ledger.input_rows + sum(status.items_written for status in statuses)
        size = self.ledger.written + sum(status.bytes_written for status in statuses)
        self.meter.update(rows, size, executor.memory_bytes(), stage.doing)
