"""`map` and `filter`, from their arguments to a `datasets.Dataset`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import xxhash

from .. import datasets_private
from ..api.mapped_export import indices_table
from ..errors import MapError, MapperError
from ..fs.paths import fs_of
from ..messages import printable
from ..plan.signature import name_of
from ..results.segments import digest_of
from ..sources.streams import write_stream
from ..values.buffers import numbers_of
from .arguments import TheirCall, their_call
from .columns import noted, rows_of
from .jobs import TheirJob, finished_job


def on_the_pool(method: str, arguments: dict[str, Any]) -> Any:
    """None if `datasets` is to make the call."""
    try:
        if (call := their_call(arguments)) is None:
            return None
        call = _map_for_filter(call) if method == "filter" else call
        with finished_job(
            dataclasses.replace(call, function=_unchanged if call.function is None else call.function)
        ) as job:
            return (_filtered if method == "filter" else _mapped)(call, job)
    except MapperError as error:
        if not (isinstance(error, MapError) and error.failures and call):
            name = f" of {name_of(arguments['function'])}" * (arguments["function"] is not None)
            reason = str(error).partition("\n")[0]
            print(printable(f"mapper: datasets runs this {method}{name} itself: {reason}"), file=sys.stderr)
            return None
        raised = _as_theirs(error, call)
    raise raised  # Only now, or it would have ours for its context.


def _as_theirs(error: MapError, call: TheirCall) -> BaseException:
    """The function's own exception. For a dead process, `datasets` has a `RuntimeError`."""
    first = error.failures[0]
    note = f"It happened {'in the batch that starts ' * call.batched}at row {first.row}."
    note += " MAPPER_MEMORY_LIMIT sets a worker's memory." * (first.kind == "memory")
    note += " The finished rows are kept, and the same call goes on from there." * call.is_cached
    message = f"{first.message} at row {first.row}\n{first.traceback}".rstrip()
    return noted(RuntimeError(message) if error.__cause__ is None else error.__cause__, note)


def _unchanged(row: Any) -> Any:
    return row


def _mapped(call: TheirCall, job: TheirJob) -> Any:
    if (made := rows_of(call, job)) is None:
        return call.dataset
    info = call.dataset.info.copy()
    info.features, table = made
    if call.cache_file_name is not None:
        table = _written(call, datasets_private.arrow_of(table))
    result = datasets.Dataset(
        table, info, call.dataset.split, fingerprint=call.new_fingerprint or job.fingerprint
    )
    return datasets_private.formatted_like(call.dataset, result)


def _written(call: TheirCall, table: pa.Table) -> Any:
    """In the files that `datasets` will look for. Other ranks may be writing them too."""
    names, parts = call.file_names(), []
    os.makedirs(os.path.dirname(os.path.abspath(names[0])), exist_ok=True)
    for name, rows in zip(names, call.parts_of(len(table)), strict=True):
        with fs_of(name).replacing(
            Path(name), durable=True, scratch=Path(f"{name}.{uuid.uuid4().hex}")
        ) as file:
            write_stream(file, table.schema, table.slice(rows.start, len(rows)).to_batches())
        parts.append(datasets_private.mapped_table(name))
    return datasets_private.end_to_end(parts)


def verdict(predicate: Callable[..., Any], names: list[str] | None, *arguments: Any, **keywords: Any) -> Any:
    if names is not None:
        arguments = dict(zip(names, arguments, strict=False)), *arguments[len(names) :]
    return {"is_kept": bool(predicate(*arguments, **keywords))}


def _always(*_: Any) -> bool:
    return True


def _map_for_filter(call: TheirCall) -> TheirCall:
    """One whose only column has either each row's verdict, or the numbers of the rows to keep."""
    predicate, names = _always if call.function is None else call.function, call.dataset.column_names
    call = dataclasses.replace(call, remove_columns=names, desc=call.desc or name_of(predicate))
    is_async = inspect.iscoroutinefunction(predicate)
    if not (call.batched or is_async or call.dataset.format["type"]):
        function = functools.partial(verdict, predicate, None if call.input_columns else names)
        return dataclasses.replace(call, function=function, input_columns=call.input_columns or names)
    # Single rows are then cut from a formatted batch, on which their types depend.
    return dataclasses.replace(
        call,
        function=datasets_private.indices_function(
            predicate, is_async, call.batched, call.with_indices, call.with_rank, call.input_columns
        ),
        batched=True,
        batch_size=1 if is_async and not call.batched else call.batch_size,
        with_indices=True,
        with_rank=True,
        features=datasets.Features({"indices": datasets.Value("uint64")}),
    )


def _filtered(call: TheirCall, job: TheirJob) -> Any:
    batches = job.source.batches(0, job.source.rows)
    values = np.concatenate([numbers_of(batch[0]) for batch in batches] or [np.empty(0, np.int64)])
    kept = np.flatnonzero(values) if values.dtype == bool else values.astype(np.int64)
    # By the rows too, since later steps are cached beside the input, and must not serve another choice.
    fingerprint = call.new_fingerprint or digest_of([job.identity, xxhash.xxh3_128_hexdigest(kept.data)])[:16]
    shown = datasets_private.indices_of(call.dataset)
    indices = indices_table(kept if shown is None else shown.to_numpy()[kept])
    if call.cache_file_name is not None:
        indices = _written(call, datasets_private.arrow_of(indices))
    return datasets_private.with_indices(call.dataset, indices, fingerprint)
