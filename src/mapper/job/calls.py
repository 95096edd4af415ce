"""From the arguments of a `Pool` method to checked requests. Nothing is started or written here."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..config import Config
from ..dataset.dataset import Dataset
from ..dataset.formats import checked_format
from ..dataset.loading import as_dataset, is_splits
from ..errors import FunctionError, OptionError, suggest
from ..sources.source import Source
from ..sources.views import check_columns
from ..storage.paths import AnyPath
from ..store.documents import Job
from ..task.spec import Kind, Payload
from ..validation import declared_schema
from ..values.kinds import schema_to_bytes
from . import options
from .fingerprint import identify
from .function import Function
from .options import Computation, Execution

_SHARED = (
    *("format", "input_columns", "with_indices", "with_rank", "fn_kwargs", "seed", "version", "output"),
    *("on_error", "max_errors", "retries", "timeout", "concurrency", "if_changed", "cache", "desc"),
)
# To `datasets`, batch_size=None means one batch of everything: it must be refused, not read as "auto".
_NONE_IS_NOT_DEFAULT = ("max_errors", "batch_size")
ARGUMENTS: dict[Kind, tuple[str, ...]] = {
    "map": (*_SHARED, "batched", "batch_size", "remove_columns", "schema"),
    "filter": (*_SHARED, "batched", "batch_size"),
    "flat_map": (*_SHARED, "schema"),
    "reduce": (*_SHARED, "batch_size"),
}


@dataclass(frozen=True)
class Request:
    job: Job
    function: Function
    source: Source
    execution: Execution
    output: AnyPath | None
    split: str | None


def requests_for(
    kind: Kind, fn: Any, dataset: Any, arguments: Mapping[str, Any], config: Config
) -> list[Request]:
    """One request, or one for each split."""
    for name in arguments.keys() - ARGUMENTS[kind]:
        raise FunctionError(f"{kind} has no argument {name!r}. {suggest(name, ARGUMENTS[kind])}")
    if not callable(fn):
        raise FunctionError(
            f"the function comes first, then the dataset, but the first argument is a {type(fn).__name__}."
        )
    given = {
        name: value for name, value in arguments.items() if value is not None or name in _NONE_IS_NOT_DEFAULT
    }
    payload = Payload(fn, options.keyword_arguments(given.get("fn_kwargs")))
    declared, output = (
        schema_to_bytes(declared_schema(given.get("schema"))),
        options.output_folder(given.get("output")),
    )
    parts = dict(dataset) if is_splits(dataset) else {None: dataset}
    checked = {}
    for split, one in parts.items():
        if split is not None and not _is_folder_name(split):
            raise OptionError(
                f"the split {split!r} cannot name a folder. Give splits plain names, such as 'train'."
            )
        data = as_dataset(one, config)
        checked[split] = (data._source, *_check(kind, payload, data, given, config))
    function = Function(payload, has_version="version" in given, needs_workers=bool(config.workers))
    requests = []
    for split, (source, computation, execution) in checked.items():
        source.check()
        folder = output / split if output and split else output
        requests.append(
            Request(
                identify(function, source, computation, declared), function, source, execution, folder, split
            )
        )
    return requests


def _is_folder_name(name: object) -> bool:
    return (
        isinstance(name, str) and name[:1] not in ("", ".", "_") and os.sep not in name and name.isprintable()
    )


def _check(
    kind: Kind, payload: Payload, data: Dataset, given: dict[str, Any], config: Config
) -> tuple[Computation, Execution]:
    derived = {
        "kind": kind,
        "format": checked_format(given.get("format", data._format)),
        "result_format": data._format,
    }
    values = {**given, **derived, **({"batched": True} if kind == "reduce" else {})}
    values["is_async"] = options.is_async(payload.fn)
    computation, execution = options.checked(Computation, values), options.checked(Execution, values)
    check_columns(computation.input_columns or (), data.schema, "input_columns")
    check_columns(computation.remove_columns, data.schema, "remove_columns")
    options.check_signature(payload, computation)
    if execution.timeout is not None and not config.workers and not computation.is_async:
        raise OptionError("timeout needs a worker process to kill, so it cannot be used with workers=0.")
    if execution.if_changed == "keep" and "output" not in given:
        raise OptionError("if_changed='keep' needs the job whose rows to keep: pass output=error.path.")
    return computation, execution
