"""Call a function of our own once a batch, on rows that it reads and answers a little at a time."""

import time

import pyarrow as pa

from ..sources.source import Source
from ..values.columns import OutputColumn, arrow_column
from ..values.facts import TYPED
from ..values.tables import RETURNED_VALUE, Rows
from .in_order import InOrder
from .segment import OpenSegment
from .strands import Numbers


class WindowRunner:
    """No row is blamed for an error: it ends the task, and reaches the caller as it is."""

    def __init__(self, segment: OpenSegment) -> None:
        self._segment = segment

    def run(self, source: Source, todo: Numbers, course: InOrder) -> None:
        segment, grid = self._segment, self._segment.plan.grid
        for start in range(0, source.rows, grid):
            window = source.window(start, min(start + grid, source.rows))
            first_row, began_at = int(todo[start]), time.monotonic()
            for batch in segment.context.payload.fn(window, first_row):
                self._add(batch, first_row)
            segment.count_calls(1, began_at, time.monotonic() - began_at)
            segment.last_row = first_row + window.rows - 1
            if not course.advance():
                return

    def _add(self, batch: pa.RecordBatch, row: int) -> None:
        columns: dict[str, OutputColumn] = {
            name: arrow_column(batch[name], TYPED) for name in batch.schema.names
        }
        returns = {RETURNED_VALUE: row}
        output = Rows(columns, batch.num_rows, lambda _: row, returns=returns, keeps_column_order=False)
        self._segment.add(output, [row], [batch.num_rows])
