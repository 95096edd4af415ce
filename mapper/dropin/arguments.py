"""The arguments of a call of `datasets`, and whether the pool can give what that library would."""

from __future__ import annotations

import dataclasses
import glob
import inspect
import numbers
import os
import string
from itertools import pairwise, starmap
from typing import Any

import datasets

from .. import datasets_private
from ..errors import Unmatched
from ..plan.signature import is_async

FORMATS = (None, "numpy", "torch", "arrow", "pandas", "polars", "custom")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TheirCall:
    """Under the names that `Dataset.map` has. Those with a default are not of `filter`, or not of every release."""

    dataset: Any
    function: Any
    with_indices: bool
    with_rank: bool
    input_columns: list[str] | None
    batched: bool
    batch_size: int
    keep_in_memory: bool
    load_from_cache_file: bool
    cache_file_name: str | None
    writer_batch_size: int | None
    fn_kwargs: dict[str, Any] | None
    num_proc: int | None
    suffix_template: str
    new_fingerprint: str | None
    desc: str | None
    drop_last_batch: bool = False
    remove_columns: list[str] | None = None
    features: Any = None
    disable_nullable: bool = False
    try_original_type: bool = True
    writer_options: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def parts(self) -> int:
        """How many `datasets` would cut the input into."""
        return min(self.num_proc or 1, len(self.dataset))

    @property
    def stays_in_memory(self) -> bool:
        """Whether `datasets` would give a result with no file, whose later steps it never caches."""
        return self.cache_file_name is None and (self.keep_in_memory or not self.dataset.cache_files)

    @property
    def is_cached(self) -> bool:
        return self.load_from_cache_file and (
            datasets.is_caching_enabled() or self.cache_file_name is not None
        )

    def parts_of(self, rows: int) -> list[range]:
        each, longer = divmod(rows, self.parts)
        return list(
            starmap(range, pairwise(rank * each + min(rank, longer) for rank in range(self.parts + 1)))
        )

    def file_names(self) -> list[str]:
        """Those that `cache_file_name` stands for."""
        assert self.cache_file_name is not None
        stem, ending = os.path.splitext(self.cache_file_name)
        suffixes = (self.suffix_template.format(rank=rank, num_proc=self.parts) for rank in range(self.parts))
        return [stem + suffix * (self.parts > 1) + ending for suffix in suffixes]


def their_call(arguments: dict[str, Any]) -> TheirCall | None:
    """None if `datasets` has no rows to compute, or will refuse the arguments. Raises `Unmatched`."""
    given = dict(arguments)
    given["dataset"] = given.pop("self")
    given["writer_options"] = {name: given.pop(name) for name in given.keys() & {"on_mixed_types"}}
    for name in given.keys() - {field.name for field in dataclasses.fields(TheirCall)}:
        raise Unmatched(f"it has the argument {name}")
    for name in given.keys() & {"input_columns", "remove_columns"}:
        if (names := given[name]) is not None:
            given[name] = [names] if isinstance(names, str) else list(names)
    for name in ("batch_size", "writer_batch_size", "num_proc"):
        given[name] = int(given[name]) if isinstance(given[name], numbers.Integral) else given[name]
    for name in given.keys() & {"with_indices", "with_rank", "batched", "try_original_type"}:
        given[name] = bool(given[name])
    if given["load_from_cache_file"] is None:
        given["load_from_cache_file"] = datasets.is_caching_enabled()
    if given["cache_file_name"] is not None:
        given["cache_file_name"] = os.fspath(given["cache_file_name"])
    if given.get("features") is not None:
        given["features"] = datasets_private.current_features(given["features"])
    call = TheirCall(**given)
    if not len(call.dataset) or _is_refused(call) or _has_files(call):
        return None
    if reason := _obstacle(call):
        raise Unmatched(reason)
    return call


def _is_refused(call: TheirCall) -> bool:
    if call.new_fingerprint is not None:
        datasets_private.check_fingerprint(call.new_fingerprint)
    fields = {field for _, field, _, _ in string.Formatter().parse(call.suffix_template) if field}
    file_name = call.cache_file_name
    return (
        (call.num_proc is not None and call.num_proc < 1)
        or fields != {"rank", "num_proc"}
        or (file_name is not None and (call.keep_in_memory or not os.path.splitext(file_name)[1]))
        or not {*(call.input_columns or ()), *(call.remove_columns or ())} <= set(call.dataset.column_names)
    )


def _has_files(call: TheirCall) -> bool:
    """Under `cache_file_name`, from a call with any `num_proc`. They are loaded whatever the function."""
    if call.cache_file_name is None or not call.load_from_cache_file:
        return False
    stem, ending = map(glob.escape, os.path.splitext(call.cache_file_name))
    parsed = string.Formatter().parse(call.suffix_template)
    suffix = "".join(glob.escape(text) + "[0-9]*" * bool(field) for text, field, _, _ in parsed)
    return os.path.exists(call.cache_file_name) or bool(glob.glob(stem + suffix + ending))


def _obstacle(call: TheirCall) -> str | None:
    function, format = call.function, call.dataset.format["type"]
    obstacles = {
        "its rank belongs to a fixed part of the rows": call.with_rank and call.parts > 1,
        "each process's part is one batch": call.batched and (call.batch_size is None or call.batch_size < 1),
        "no batch is whole": call.batched
        and call.drop_last_batch
        and len(call.dataset) < (call.batch_size or 0),
        "input_columns is empty": call.input_columns is not None and not call.input_columns,
        "it has disable_nullable": call.disable_nullable,
        "the dataset has a search index": call.dataset.list_indexes(),
        f"the dataset's format is {format!r}": format not in FORMATS,
        "the function is a class": isinstance(function, type),
        "the function hides an `async def`": callable(function)
        and is_async(function) != inspect.iscoroutinefunction(function),
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)
