"""The commands that take a job's or a dataset's path. Each returns whether all is well."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from ..api.cells import describe_type
from ..api.loading import load
from ..api.partial import read_unfinished
from ..api.pool import Pool
from ..api.sheet import Sheet
from ..config import Config
from ..errors import CorruptDataError
from ..fs.interface import AnyPath
from ..messages import bytes_text, count_text, duration_text, printable
from ..results import status as inspection
from ..results.layout import MANIFEST_NAME, Layout
from ..values.metadata import tagged_fields
from .watch import follow

SHOWN_FAILURES = 10
SHOWN_ROWS = 5
MAX_JSON_ELEMENTS = 1000


def status(path: AnyPath, as_json: bool, watch: bool) -> bool:
    found = follow(path, as_json) if watch else inspection.status_of(path)
    if as_json:
        print(json.dumps(dataclasses.asdict(found), indent=None if watch else 2))
        return found.state == "finished"
    lines = [
        f"{found.name}: {found.state}",
        f"rows: {found.done:,} done, {found.failed:,} failed, {found.left:,} left, of {found.input_rows:,}",
        f"output: {count_text(found.output_rows, 'row')}, {bytes_text(found.size)}",
    ]
    if found.reason:
        lines.append("why: " + found.reason.partition("\n")[0])
    lines += [f"  row {one.row} ({one.kind}): {one.message}" for one in found.failures[:SHOWN_FAILURES]]
    if found.failures[SHOWN_FAILURES:]:
        lines.append(f"  and {found.failed - SHOWN_FAILURES:,} more; --json lists them all")
    if found.state in ("unfinished", "damaged"):
        lines.append("next: run the same call again" + ", or `mapper resume`" * (found.state == "unfinished"))
    print("\n".join(map(printable, lines)))
    return found.state == "finished"


def show(path: AnyPath, as_json: bool) -> bool:
    layout, so_far = Layout(path), None
    # A finished result stands until a job that replaces it is seen to be running.
    if layout.job.exists() and (layout.is_locked() or not layout.manifest.exists()):
        so_far = read_unfinished(path, Config(), lambda job: (job, job.first_rows(SHOWN_ROWS)))
    if so_far:
        job, first_rows = so_far
        rows = job.rows
    else:
        dataset = load(path)
        first_rows = dataset.with_format("arrow")[:SHOWN_ROWS]  # Raises, where a repr would not.
        rows = len(dataset)
    shown = load(first_rows)
    if as_json:
        schema = {name: describe_type(field.type) for name, field in tagged_fields(shown.schema).items()}
        found = {"rows": rows, "schema": schema, "first_rows": _plain(list(shown))}
        print(json.dumps(found | ({"partial": True} if so_far else {}), indent=2))
    else:
        print(Sheet.of_first(shown._source, "python", SHOWN_ROWS, rows).by_column())
        if so_far:
            total = count_text(job.job.input.rows, "row")
            print(f"The job is unfinished: these are from {job.input_rows:,} of {total}.")
    return not so_far  # A script must not take a part for the whole.


def _plain(value: Any) -> Any:
    """As strict JSON."""
    if isinstance(value, np.ndarray):
        return (
            _plain(value.tolist()) if value.size <= MAX_JSON_ELEMENTS else f"{value.dtype}{list(value.shape)}"
        )
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_json else str(value)


def history(path: AnyPath, as_json: bool) -> bool:
    steps = load(path).history
    if as_json:
        print(
            json.dumps(
                [{**dataclasses.asdict(one), "started": one.started.isoformat()} for one in steps], indent=2
            )
        )
        return True
    lines = [] if steps else [f"No job made {path}."]
    for number, step in enumerate(steps, 1):
        took = "" if step.seconds is None else f", {duration_text(step.seconds)}"
        lines.append(
            f"{number}. {step.function}: {step.started:%Y-%m-%d %H:%M:%S}{took}, {step.rows_run:,} rows run, "
            f"{step.rows_reused:,} reused, {bytes_text(step.bytes_written)} written"
        )
        lines += [f"     {line}" for line in (step.source or "").expandtabs(4).splitlines()]
        lines += [f"     where {name} = {value}" for name, value in step.values.items()]
    print("\n".join(map(printable, lines)))
    return True


def verify(path: AnyPath, as_json: bool) -> bool:
    try:
        verdict = inspection.verify(path)
    except CorruptDataError as error:
        if not as_json:
            raise
        verdict = inspection.Verification(0, 0, False, {MANIFEST_NAME: str(error)})
    is_well = verdict.is_finished and not verdict.damage
    if as_json:
        print(json.dumps({"ok": is_well, **dataclasses.asdict(verdict)}, indent=2))
        return is_well
    for name, problem in verdict.damage.items():
        print(f"{name} {problem}")
    summary = f"{count_text(verdict.shards, 'shard')}, {bytes_text(verdict.size)}"
    if verdict.damage:
        remedy = "with cache=False" if MANIFEST_NAME in verdict.damage else "to recompute the damaged shards"
        print(f"{summary}: {count_text(len(verdict.damage), 'problem')}. Run the job again {remedy}.")
    else:
        print(f"{summary}: all intact{'' if verdict.is_finished else ', but the job is unfinished'}.")
    return is_well


def resume(path: AnyPath) -> bool:
    with Pool() as pool:
        result = pool.resume(str(path))
    print(printable(f"{count_text(len(result), 'row')} in {result.path}"))
    return True
