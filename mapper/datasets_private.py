"""All that this package uses of Hugging Face `datasets` beyond its documented interface.

A new release is checked against this file, by `make test-versions`, before `TESTED` takes it in.
Importing this module does not import `datasets`.
"""

from __future__ import annotations

import copy
import functools
import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

TESTED = (4, 0), (5, 2)
"""The first and the last minor release."""

Replay = tuple[str, tuple[Any, ...], dict[str, Any]]
"""A method of `pa.Table` and its arguments. A mapped table pickles as its file's path and a list of these."""


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f"datasets.{name}")


def is_tested(version: str) -> bool:
    return TESTED[0] <= tuple(map(int, re.findall(r"\d+", version)[:2])) <= TESTED[1]


def is_own_call(module_name: str) -> bool:
    """Whether a `map` from this module serves `cast` or the like. A `DatasetDict` only passes on its user's."""
    return module_name.startswith("datasets.") and module_name != "datasets.dataset_dict"


# Datasets and their tables.


def indices_of(dataset: Any) -> Any:
    """The rows of its table that it shows, as an Arrow column. None if that is all of them, in order."""
    return None if dataset._indices is None else dataset._indices.column(0)


def with_indices(dataset: Any, indices: Any, fingerprint: str) -> Any:
    """A copy that shows these rows of its table."""
    view = copy.deepcopy(dataset)
    view._indices, view._fingerprint = indices, fingerprint
    return view


def formatted_like(original: Any, result: Any) -> Any:
    """The result, given the format that `map` hands on."""
    return _module("arrow_dataset").transmit_format(lambda _: result)(original)


def check_fingerprint(fingerprint: str) -> None:
    _module("fingerprint").validate_fingerprint(fingerprint)


def current_features(features: Any) -> Any:
    """With `Sequence` and plain lists as `List`."""
    return _module("features.features")._fix_for_backward_compatible_features(features)


def blocks_of(table: Any) -> list[list[Any]]:
    """Of a concatenation: its parts end to end, each as tables side by side."""
    return getattr(table, "blocks", [])


def file_of(table: Any) -> tuple[str | None, list[Replay]]:
    return getattr(table, "path", None), getattr(table, "replays", [])


def arrow_of(table: Any) -> Any:
    return table.table


def table_in_memory(arrow: Any) -> Any:
    return _module("table").InMemoryTable(arrow)


def end_to_end(tables: Sequence[Any]) -> Any:
    return _module("table").concat_tables(tables)


def mapped_table(path: str, replays: list[Replay] | None = None) -> Any:
    return _module("table").MemoryMappedTable.from_file(path, replays)


# What a function is given.


def formatter_for(format: str | None, features: Any, keywords: Mapping[str, Any]) -> Any:
    return _module("formatting").get_formatter(format, features=features, **keywords)


def formatted(table: Any, formatter: Any, is_batch: bool, columns: Sequence[str] | None) -> Any:
    key = range(table.num_rows) if is_batch else 0
    return _module("formatting").format_table(table, key, formatter, format_columns=columns)


def values_read(value: Any) -> dict[Any, Any] | None:
    """Of a lazy row or batch: what has been read or assigned. None for anything else."""
    if not isinstance(value, _lazy("Dict")):
        return None
    return {key: one for key, one in value.data.items() if key not in value.keys_to_format}


@functools.cache
def _lazy(kind: str) -> Any:
    return getattr(_module("formatting.formatting"), f"Lazy{kind}")


def _reduced(lazy: Any, kind: str) -> tuple[Any, ...]:
    """A copy or a pickle of one of our subclasses is of the library's own class."""
    state = {name: getattr(lazy, name) for name in ("data", "keys_to_format", "pa_table", "formatter")}
    return object.__new__, (_lazy(kind),), state


@functools.cache
def lazy_batch_class() -> Any:
    """A `LazyBatch` that tells its `on_read` of each column that it formats."""

    class LazyBatch(_lazy("Batch")):  # type: ignore[misc]
        def format(self, key: str) -> Any:
            self.on_read(key, values := super().format(key))
            return values

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _reduced(self, "Batch")

    return LazyBatch


class _Chunk(Protocol):
    table: Any
    formatter: Any
    scalars: Mapping[str, list[Any]]

    def take(self, name: str, index: int) -> Any:
        """Raises `LookupError` to leave the value to the formatter."""


@functools.cache
def lazy_row_class() -> Any:
    """A `LazyRow` for row `_index` of a chunk. It keeps this class, and has no state, while only scalars are read."""

    class LazyRow(_lazy("Row")):  # type: ignore[misc]
        def __init__(self, chunk: _Chunk, index: int) -> None:
            self._chunk, self._scalars, self._index = chunk, chunk.scalars, index

        formatter = functools.cached_property(lambda self: self._chunk.formatter)
        pa_table = functools.cached_property(lambda self: self._chunk.table.slice(self._index, 1))

        def format(self, key: str) -> Any:
            try:
                return self._chunk.take(key, self._index)
            except LookupError:
                pass
            return super().format(key)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _reduced(self, "Row")

    def opened(row: Any) -> Any:
        row.__class__, names = LazyRow, row._chunk.table.column_names
        row.data, row.keys_to_format = dict.fromkeys(names), set(names)
        return row

    class UnopenedRow(LazyRow):
        data = property(lambda self: opened(self).data)
        keys_to_format = property(lambda self: opened(self).keys_to_format)

        def __getitem__(self, key: str) -> Any:
            try:
                return self._scalars[key][self._index]
            except KeyError:
                pass
            return opened(self)[key]

        def __copy__(self) -> Any:
            return copy.copy(opened(self))

    return UnopenedRow


def indices_function(
    predicate: Any, is_async: bool, batched: bool, with_indices: bool, with_rank: bool, input_columns: Any
) -> Any:
    """What `filter` maps over batches, with their indices and the rank, to get the column `indices`."""
    function = getattr(_module("arrow_dataset"), "async_" * is_async + "get_indices_from_mask_function")
    return functools.partial(function, predicate, batched, with_indices, with_rank, input_columns, None)


def calls_in_flight() -> int:
    """Of an `async def`, in each process."""
    return int(_module("config").MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL)


# How results are encoded.


class _Converted:
    """Passes an Arrow array off as values that `pa.array` has yet to convert."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __arrow_array__(self, type: Any = None) -> Any:
        return self._array

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def encoded(
    values: Any, name: str, declared: Any, tried: Any, options: Mapping[str, Any], converted: Any = None
) -> tuple[Any, Any]:
    """The array and the feature of a file's first batch. `converted` is what `pa.array` would make of the values."""
    import pyarrow as pa

    data = values if converted is None else _Converted(converted)
    sequence = _module("arrow_writer").OptimizedTypedSequence(data, declared, tried, name, **options)
    return pa.array(sequence), sequence.get_inferred_type()


def cast_array(array: Any, feature: Any) -> Any:
    return _module("table").cast_array_to_feature(array, feature)


def cast_table(table: Any, schema: Any) -> Any:
    return _module("table").table_cast(table, schema)


def inferring_writer(stream: Any, features: Any, batch_size: int | None, options: Mapping[str, Any]) -> Any:
    """That of a `map` without `features=`, over a dataset with these."""
    writer = _module("arrow_writer").ArrowWriter
    return writer(
        features=features, stream=stream, writer_batch_size=batch_size, update_features=True, **options
    )
