"""`map` and `filter`, from their arguments to a `datasets.Dataset`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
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
from ..sources.source import Indices
from ..sources.streams import write_stream
from ..values.buffers import numbers_of
from .arguments import TheirCall, their_call
from .columns import noted, rows_of
from .jobs import Finished, finished_job


def on_the_pool(method: str, arguments: dict[str, Any]) -> Any:
    """None if `datasets` is to make the call."""
    try:
        call = their_call(arguments)
        return call and (_map if method == "map" else _filter)(call)
    except MapError as error:
        raised = _as_theirs(error, arguments)
    except MapperError as error:
        name = f" of {name_of(arguments['function'])}" * (arguments["function"] is not None)
        reason = str(error).partition("\n")[0]
        print(printable(f"mapper: datasets runs this {method}{name} itself: {reason}"), file=sys.stderr)
        return None
    raise raised


def _as_theirs(error: MapError, arguments: dict[str, Any]) -> BaseException:
    first = error.failures[0]
    is_batch = arguments["batched"] or (arguments["self"].format["type"] and "features" not in arguments)
    note = f"It happened {'in the batch that starts ' * bool(is_batch)}at row {first.row}."
    if os.path.exists(error.path):
        note += " The finished rows are kept, and the same call goes on from there."
    return noted(error.__cause__ or RuntimeError(f"{first.message}\n{first.traceback}".rstrip()), note)


def _unchanged(row: Any) -> Any:
    return row


def _map(call: TheirCall) -> Any:
    call, dataset = dataclasses.replace(call, function=call.function or _unchanged), call.dataset
    with finished_job(call) as job:
        if (made := rows_of(call, job)) is None:
            return dataset
        info = dataset.info.copy()
        info.features, table = made
        if call.cache_file_name is not None:
            table = _written(call, datasets_private.arrow_of(table))
        fingerprint = call.new_fingerprint or job.fingerprint
        result = datasets.Dataset(table, info, dataset.split, fingerprint=fingerprint)
    return datasets_private.formatted_like(dataset, result)


def _written(call: TheirCall, table: pa.Table) -> Any:
    """In the files that `datasets` will look for."""
    names, parts = call.file_names(), []
    os.makedirs(os.path.dirname(os.path.abspath(names[0])), exist_ok=True)
    for name, rows in zip(names, call.parts_of(len(table)), strict=True):
        with fs_of(name).replacing(Path(name), durable=True) as file:
            write_stream(file, table.schema, table.slice(rows.start, len(rows)).to_batches())
        parts.append(datasets_private.mapped_table(name))
    return datasets_private.end_to_end(parts)


def _verdict(predicate: Callable[..., Any], names: list[str] | None, *arguments: Any, **keywords: Any) -> Any:
    if names is not None:
        arguments = dict(zip(names, arguments, strict=False)), *arguments[len(names) :]
    return {"is_kept": bool(predicate(*arguments, **keywords))}


def _always(*_: Any) -> bool:
    return True


def _filter(call: TheirCall) -> Any:
    dataset, predicate = call.dataset, call.function or _always
    is_async, names = inspect.iscoroutinefunction(predicate), dataset.column_names
    as_map = dataclasses.replace(
        call, remove_columns=names, desc=call.desc or f"{name_of(predicate)} (filter)"
    )
    if call.batched or is_async or dataset.format["type"] is not None:
        # Single rows are then cut from a formatted batch, on which their types depend.
        function = datasets_private.indices_function(
            predicate, is_async, call.batched, call.with_indices, call.with_rank, call.input_columns
        )
        as_map = dataclasses.replace(
            as_map,
            function=function,
            batched=True,
            batch_size=1 if is_async and not call.batched else call.batch_size,
            with_indices=True,
            with_rank=True,
            features=datasets.Features({"indices": datasets.Value("uint64")}),
        )
    else:
        function = functools.partial(_verdict, predicate, None if call.input_columns else names)
        as_map = dataclasses.replace(as_map, function=function, input_columns=call.input_columns or names)
    with finished_job(as_map) as job:
        kept = _kept_rows(job)
        # By the rows, since later steps are cached beside the input, and must not serve another choice.
        fingerprint = (
            call.new_fingerprint or digest_of([job.identity, xxhash.xxh3_128_hexdigest(kept.data)])[:16]
        )
    shown = datasets_private.indices_of(dataset)
    indices = indices_table(kept if shown is None else shown.to_numpy()[kept])
    if call.cache_file_name is not None:
        indices = _written(call, datasets_private.arrow_of(indices))
    return datasets_private.with_indices(dataset, indices, fingerprint)


def _kept_rows(job: Finished) -> Indices:
    batches = job.source.batches(0, job.source.rows)
    values = np.concatenate([numbers_of(batch[0]) for batch in batches] or [np.empty(0, np.int64)])
    return np.flatnonzero(values) if values.dtype == bool else values.astype(np.int64)
