"""What the function is given, and what its call does to the row or batch."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa

from ... import datasets_private
from ...errors import Unmatched
from ...values.columns import KEEP
from ...values.conform import conform_batch
from ...values.kinds import inner_fields
from ..manner import features_from, manner_from
from ..plan import Plan
from ..row import DELETED

Result: TypeAlias = dict[Any, Any] | pa.Table | None
"""Of one call. A dict has what differs from the input less its removed columns: a value, `KEEP` or `DELETED`."""

_EXACT_TYPES = {
    pa.type_for_alias(name)
    for name in [
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "float",
        "double",
        "string",
        "large_string",
        "binary",
    ]
}
"""Their values come back from Python as they were."""
_TAKEN = object()


def _is_exact(type_: pa.DataType) -> bool:
    return (
        all(_is_exact(one.type) for one in inner_fields(type_)) if type_.num_fields else type_ in _EXACT_TYPES
    )


def is_plain_feature(feature: Any) -> bool:
    """Whether it only says how values are stored, and neither decodes nor encodes them."""
    if isinstance(feature, dict):
        return all(map(is_plain_feature, feature.values()))
    if isinstance(feature, datasets.List | datasets.LargeList):
        return is_plain_feature(feature.feature)
    return isinstance(feature, datasets.Value | datasets.ClassLabel)


class _Decoded(dict[str, list[Any]]):
    """Those columns of a table that are named, each converted when first asked for."""

    def __init__(self, table: pa.Table, names: set[str]) -> None:
        self._table, self._names = table, names

    def __missing__(self, name: str) -> list[Any]:
        if name not in self._names:
            raise KeyError(name)
        return self.setdefault(name, self._table[name].to_pylist())


class TheirInputs:
    """For the calls of one task."""

    def __init__(self, plan: Plan, format_keywords: Mapping[str, Any]) -> None:
        manner = manner_from(plan.as_datasets)
        self.plan, self.features = plan, features_from(manner.features)
        self.schema = self.features.arrow_schema
        self.is_lazy = manner.format is None and not plan.input_columns
        self.formatter = datasets_private.formatter_for(manner.format, self.features, format_keywords)
        exact = [
            field
            for field in self.schema
            if manner.format is None and is_plain_feature(self.features[field.name]) and _is_exact(field.type)
        ]
        self.exact = {field.name for field in exact}
        """The columns that we convert ourselves."""
        self.scalars = {field.name for field in exact if not field.type.num_fields and manner.tries_old_types}
        """Of those, the ones that are stored as they were for having been read."""

    def table_of(self, batches: list[pa.RecordBatch]) -> pa.Table:
        return pa.Table.from_batches([conform_batch(one, self.schema) for one in batches], self.schema)

    def batch(self, table: pa.Table) -> tuple[Any, dict[str, list[Any]]]:
        """Also the scalar columns as they are first read."""
        originals: dict[str, list[Any]] = {}
        if not self.is_lazy:
            return datasets_private.formatted(table, self.formatter, True, self.plan.input_columns), originals

        def note(name: str, values: list[Any]) -> None:
            if name in self.scalars:
                originals.setdefault(name, values[:])

        (batch := datasets_private.lazy_batch_class()(table, self.formatter)).on_read = note
        return batch, originals

    def result_of(self, given: Any, returned: Any) -> Result:
        if (
            returned is None
            or isinstance(returned, pa.Table | pd.DataFrame)
            or _is_polars(returned, "DataFrame")
        ):
            return _as_table(returned)
        if not isinstance(returned, Mapping):
            raise TypeError(
                f"the function returned a {type(returned).__name__}. It must return a dict, a table or None."
            )
        read, removed = datasets_private.values_read(returned), self.plan.removed
        updates = dict(returned) if read is None else {key: read[key] for key in read if key not in removed}
        if self.plan.batched:
            _check_columns(updates)
        if not isinstance(given, Mapping):
            return {**dict.fromkeys(self.features, DELETED), **updates}
        if not self.is_lazy:
            return updates
        read = read if returned is given else datasets_private.values_read(given)
        assert read is not None
        deleted = {name: DELETED for name in self.features if name not in given}
        return {**deleted, **{key: read[key] for key in read if key not in removed}, **updates}


class RowInputs:
    """The rows of one chunk."""

    def __init__(self, inputs: TheirInputs, batch: pa.RecordBatch) -> None:
        self.table = table = inputs.table_of([batch])
        self._inputs, self._named, self.formatter = inputs, inputs.plan.input_columns, inputs.formatter
        self.scalars = _Decoded(table, inputs.scalars)
        self._others = _Decoded(table, inputs.exact - inputs.scalars)

    def take(self, name: str, index: int) -> Any:
        """A list or a dict is handed out once, since the function may change it."""
        if name in self._inputs.scalars:
            return self.scalars[name][index]
        values = self._others[name]
        value, values[index] = values[index], _TAKEN
        if value is _TAKEN:
            raise LookupError
        return value

    def row(self, index: int) -> Any:
        if self._inputs.is_lazy:
            return datasets_private.lazy_row_class()(self, index)
        if self._named and self._inputs.exact.issuperset(self._named):
            return {name: self.take(name, index) for name in dict.fromkeys(self._named)}
        return datasets_private.formatted(self.table.slice(index, 1), self.formatter, False, self._named)


def is_as_read(values: Any, original: list[Any] | None) -> bool:
    is_alike = original is not None and type(values) is list and len(values) == len(original)
    return values is KEEP or (is_alike and all(map(operator.is_, values, original or ())))


def _is_polars(value: Any, kind: str) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(value, getattr(polars, kind))


def _as_table(returned: Any) -> pa.Table | None:
    if isinstance(returned, pd.DataFrame):
        return pa.Table.from_pandas(returned)
    return returned if returned is None or isinstance(returned, pa.Table) else returned.to_arrow()


def _check_columns(columns: dict[Any, Any]) -> None:
    allowed = (list, np.ndarray, pd.Series, getattr(sys.modules.get("torch"), "Tensor", list))
    for name, values in columns.items():
        if isinstance(values, allowed) or _is_polars(values, "Series"):
            continue
        if type(values).__module__.startswith(("tensorflow", "jax", "polars")):
            raise Unmatched(f"the function returns a {type(values).__name__} for column {name!r}")
        raise TypeError(
            f"the function returned a {type(values).__name__} for column {name!r}. With batched=True it must "
            "return a list, an array, a tensor or a Series."
        )
