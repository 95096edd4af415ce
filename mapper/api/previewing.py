"""Make a `Preview` of a trial: gather its rows, compare them with the last version's, and project the full job."""

import contextlib
import datetime
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..config import Config
from ..coordinator.run import Trial
from ..errors import MapperError
from ..fs.interface import AnyPath
from ..messages import count_text, printable
from ..plan.kin import book_of
from ..plan.request import Request
from ..plan.sampling import are_too_cheap_to_time, projected_seconds
from ..sources.memory import MemorySource
from ..sources.restore import input_files, results_in
from ..sources.source import as_array
from ..values.metadata import tagged_fields
from .cells import cell_text, cells_of
from .dataset import Dataset
from .preview import Preview, Printout
from .versions import Outputs, differing_columns, earlier_versions, outputs_of

SHOWN_ROWS = 8
SHOWN_INPUTS, SHOWN_OUTPUTS = 2, 3
TABLE_CHARS = 100
MIN_CELL_CHARS = 14


class _Comparison(NamedTuple):
    old: Outputs
    differences: dict[int, list[str]]
    """The columns, by row."""
    description: str


def preview_of(
    trial: Trial, request: Request, output: AnyPath | None, config: Config, workers: int
) -> Preview:
    held, plan, source = trial.held, request.plan, request.source
    new = outputs_of(held, source, trial.sample, config.cache_dir)
    table = pa.concat_tables([pa.Table.from_batches([], new.schema), *new.by_row.values()])
    inputs = pa.Table.from_batches(source.take(as_array(list(new.by_row))), source.schema)
    comparison = _compared(trial, new, request, output, config.cache_dir)
    calls_left = math.ceil(source.rows / held.job.grid) - len(new.records)
    costs = [one.segment.cost for one in new.records]
    tried = sum(stop - start for start, stop in trial.sample)
    rows = Dataset(MemorySource(table), plan.result_format, options=request.result_options)
    report = Printout(
        printable(plan.desc or held.job.name),
        tried,
        source.rows,
        are_too_cheap_to_time(costs) and not plan.rate_limit,
        comparison.description if comparison else "",
        *_table(
            new, comparison, inputs.select(_read_columns(trial, new, inputs, config.cache_dir)), plan.kind
        ),
    )
    return Preview(
        rows,
        trial.failures,
        len(comparison.differences) if comparison else None,
        projected_seconds(costs, calls_left, plan, workers),
        round(_bytes(table, inputs, new, request, output is not None) * source.rows / max(tried, 1)),
        report,
    )


def _bytes(table: pa.Table, inputs: pa.Table, new: Outputs, request: Request, stands_alone: bool) -> int:
    """In the cache, the columns that stay are linked from a result, and copied whole from any other input."""
    description, passed = request.job.input.source, list(new.passed)
    is_linked = results_in(description) and not input_files(description)
    written = (
        [table] if stands_alone else [table.drop_columns(passed), inputs.select([] if is_linked else passed)]
    )
    return sum(map(_stored_bytes, written))


def _stored_bytes(table: pa.Table) -> int:
    """Without what a file has once, whatever its rows."""
    whole = table.combine_chunks()
    return int(whole.nbytes - whole[:0].nbytes)


def _compared(
    trial: Trial, new: Outputs, request: Request, output: AnyPath | None, cache_dir: Path
) -> _Comparison | None:
    for held in earlier_versions(trial.held, output, cache_dir):
        with contextlib.suppress(OSError, MapperError):  # It may be damaged, or on its way out.
            old = outputs_of(held, request.source, trial.sample, cache_dir)
            if rows := sorted(old.by_row.keys() & new.by_row.keys()):
                each = (
                    (row, differing_columns(old.by_row[row], new.by_row[row], old.passed & new.passed))
                    for row in rows
                )
                started = datetime.datetime.fromtimestamp(held.job.basis.started_ns / 1e9)
                description = (
                    f"{count_text(len(rows), 'row')}, against the version of {started:%Y-%m-%d %H:%M:%S}"
                )
                return _Comparison(old, {row: names for row, names in each if names is not None}, description)
    return None


def _read_columns(trial: Trial, new: Outputs, inputs: pa.Table, cache_dir: Path) -> list[str]:
    book = book_of(trial.held.job, trial.held.layout.root, cache_dir)
    pages = filter(None, (book.page(one.segment.token) for one in new.records[:SHOWN_ROWS]))
    read = {
        name
        for page in pages
        for one in page.sections
        for pattern in one.patterns
        for name in pattern.scope.read
    }
    return ([name for name in inputs.column_names if name in read] or inputs.column_names)[:SHOWN_INPUTS]


def _table(
    new: Outputs, comparison: _Comparison | None, inputs: pa.Table, kind: str
) -> tuple[list[str], list[list[str]]]:
    """The rows that changed if any did, with each old value beside the new."""
    differences = comparison.differences if comparison else {}
    versions = {"old ": comparison.old, "new ": new} if comparison and differences else {"": new}
    made = [name for names in differences.values() for name in names] or new.schema.names
    names = [name for name in dict.fromkeys(made) if differences or name not in new.passed][:SHOWN_OUTPUTS]
    if kind == "filter":
        names = ["kept"]
    headings = ["row", *inputs.column_names, *(f"{age}{name}" for name in names for age in versions)]
    width = max(TABLE_CHARS // max(len(headings) - 1, 1) - 2, MIN_CELL_CHARS)
    places = {row: place for place, row in enumerate(new.by_row)}
    lines = [
        [
            str(row),
            *(_texts(inputs.slice(places[row], 1), name, width) for name in inputs.column_names),
            *(
                str(len(one.by_row[row]) > 0) if kind == "filter" else _texts(one.by_row[row], name, width)
                for name in names
                for one in versions.values()
            ),
        ]
        for row in list(differences or new.by_row)[:SHOWN_ROWS]
    ]
    return _cut(headings, width), [_cut(line, width) for line in lines]


def _texts(rows: pa.Table, name: str, width: int) -> str:
    if name not in rows.column_names or not rows.num_rows:
        return "-"
    cells = cells_of(rows[:SHOWN_ROWS].to_batches(), tagged_fields(rows.schema)[name], width)
    return ", ".join(cell.text for cell in cells)


def _cut(cells: Sequence[str], width: int) -> list[str]:
    return [cell_text(cell, width) for cell in cells]
