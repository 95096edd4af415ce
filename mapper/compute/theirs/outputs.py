"""Encode the results of one step as the writer of `datasets` would, were they the first that it saw."""

from __future__ import annotations

import dataclasses
import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ... import datasets_private
from ...errors import Unmatched
from ...values.columns import KEEP, ArrowColumn, OutputColumn, arrow_column
from ...values.conform import conform
from ...values.encode import Encoded, Site
from ...values.facts import INPUT, PYTHON, TYPED, Facts, Form
from ...values.kinds import (
    BOOL,
    BYTES,
    FLOAT,
    INT,
    LIST,
    NULL,
    OTHER,
    STRING,
    STRUCT,
    contains,
    inner_fields,
    is_bytes_and_path,
    kind_of,
    storage_field,
)
from ...values.pickled import pickled
from ...values.place import Place
from ...values.tables import Rows
from ...values.their_rules import MAPPING, NOTHING, NULL_FEATURE, PICKLED, SORT, TABLE, common_feature
from ..manner import features_from, manner_from
from .inputs import TheirInputs, is_plain_feature
from .uniform import uniform_array

_KINDS: dict[str, Any] = {
    NULL: type(None),
    BOOL: bool | np.bool_,
    INT: numbers.Number,
    STRING: str,
    BYTES: bytes,
}


@dataclasses.dataclass(frozen=True)
class _EncodedColumn(ArrowColumn):
    feature: str
    step: Sequence[int]
    """Its input rows."""
    step_rows: int
    sorts: frozenset[str] = frozenset()

    def slice(self, start: int, stop: int) -> ArrowColumn:
        return dataclasses.replace(self, data=self.data.slice(start, stop - start))

    def encode(self, site: Site) -> Encoded:
        # By the last row, since only all the rows together have shown this feature.
        forms = {Form.of(self.feature, self.origin, self.field): self.step[-1]}
        forms |= {Form(sort, SORT): self.step[-1] for sort in self.sorts}
        return Encoded(self.array(), Facts(forms, len(self), opening=(self.step[0], self.step_rows)))


class TheirOutputs:
    """For the calls of one task."""

    def __init__(self, inputs: TheirInputs, source_fields: Mapping[str, pa.Field]) -> None:
        self._manner = manner = manner_from(inputs.plan.as_datasets)
        self._old, self._old_schema, self._fields = inputs.features, inputs.schema, source_fields
        self._declared = None if manner.declared is None else features_from(manner.declared)
        self._is_batched = inputs.plan.batched
        self._texts: dict[str, tuple[Any, str]] = {}

    def of_nothing(self, step: Sequence[int]) -> Rows:
        return Rows({}, 0, lambda _: step[0], returns={Form("", NOTHING): step[0]})

    def of_table(self, table: pa.Table, step: Sequence[int]) -> Rows:
        # Single rows are joined as they are, so that even a column of None is of another type.
        shape = sorted(table.column_names) if self._is_batched else str(table.schema.remove_metadata())
        if self._declared is not None:
            table = datasets_private.cast_table(table, self._declared.arrow_schema)
        if len(set(table.column_names)) < table.num_columns:
            raise Unmatched("the function returns two columns of one name")
        features = datasets.Features.from_arrow_schema(table.schema)
        columns = {
            name: self._column(name, *self._with_feature(name, table[name], feature), TYPED, step)
            for name, feature in features.items()
        }
        return self._rows(columns, Form(json.dumps(shape), TABLE), step)

    def of_columns(self, values: dict[Any, Any], table: pa.Table, step: Sequence[int]) -> Rows:
        """Each is `KEEP`, or as a batched function returns it. `table` has the input rows."""
        if not all(type(name) is str for name in values):
            raise Unmatched("the function returns a column whose name is no string")
        if self._declared is not None and values.keys() != self._declared.keys():
            raise Unmatched("features= names other columns than the result has")
        columns = {name: self._of_values(name, one, table, step) for name, one in values.items()}
        if len(lengths := {len(one): name for name, one in columns.items()}) > 1:
            (first, one), (second, other), *_ = lengths.items()
            raise pa.ArrowInvalid(f"column {other!r} has {second} values, but column {one!r} has {first}.")
        return self._rows(columns, Form(json.dumps(sorted(columns)), MAPPING), step)

    def _rows(self, columns: Mapping[str, OutputColumn], shape: Form, step: Sequence[int]) -> Rows:
        if not columns:
            raise Unmatched("the result has no columns")
        count = len(next(iter(columns.values())))
        locate = step.__getitem__ if count == len(step) else lambda _: step[0]
        return Rows(columns, count, locate, {}, {shape: step[0]}, shape.origin == MAPPING)

    def _of_values(self, name: str, values: Any, table: pa.Table, step: Sequence[int]) -> OutputColumn:
        declared = None if self._declared is None else self._declared[name]
        if values is KEEP and declared in (None, self._old[name]):
            return arrow_column(_in_storage(table[name]), INPUT, self._fields[name])
        if isinstance(values := table[name] if values is KEEP else values, pa.Array | pa.ChunkedArray):
            array = values if declared is None else datasets_private.cast_array(values, declared)
            feature = datasets.Features.from_arrow_schema(pa.schema({name: array.type}))[name]
            column = self._column(name, *self._with_feature(name, array, feature), TYPED, step)
        else:
            column = self._column(name, *self._encoded(name, values, declared), step)
        takes_any = declared is None or type(declared).__name__ == "Json"
        return column if takes_any else dataclasses.replace(column, sorts=_sorts_of(values))

    def _encoded(self, name: str, values: Any, declared: Any) -> tuple[Any, Any, str]:
        """With the feature, and the origin of its form."""
        tried = self._old.get(name) if declared is None and self._manner.tries_old_types else None
        if declared is None and type(values) is list and all(one is None for one in values):
            return pa.nulls(len(values)), datasets.Value("null"), PYTHON
        if (array := _as_arrays(values, wanted := tried if declared is None else declared)) is not None:
            return array, wanted, TYPED
        is_plain = all(one is None or is_plain_feature(one) for one in (declared, tried))
        uniform = uniform_array(values) if is_plain else None
        options = self._manner.writer_options
        try:
            encoded = datasets_private.encoded(values, name, declared, tried, options, uniform)
        except Exception:
            # Unless a value fails on its own, the batches of `datasets` may never bring these together.
            if declared is not None or self._is_batched or len(values) == 1:
                raise
            for one in values:
                datasets_private.encoded([one], name, None, tried, options)
            return _pickled(name, values)
        array, feature = self._with_feature(name, *encoded)
        if (
            declared is not None
            or (not is_plain and feature == tried)
            or contains(array.type, is_bytes_and_path)
        ):
            return array, feature, TYPED
        uniform = uniform if is_plain else uniform_array(values)
        if uniform is not None and common_feature(map(_kinds, (uniform.type, array.type))) != PICKLED:
            return array, feature, PYTHON if _gives_back(uniform.type, array.type) else TYPED
        return (
            _pickled(name, values) if type(values) is list or uniform is not None else (array, feature, TYPED)
        )

    def _with_feature(self, name: str, array: Any, feature: Any) -> tuple[Any, Any]:
        """A column of its old type keeps its old feature."""
        if self._declared is not None:
            feature = self._declared[name]
        elif name in self._old and array.type == self._old_schema.field(name).type:
            return array, self._old[name]
        is_right = array.type == datasets.Features({name: feature}).type[0].type
        return array if is_right else datasets_private.cast_array(array, feature), feature

    def _column(
        self, name: str, array: Any, feature: Any, origin: str, step: Sequence[int]
    ) -> _EncodedColumn:
        if name not in self._texts or self._texts[name][0] != feature:
            described = feature if feature is PICKLED else datasets.Features({name: feature}).to_dict()[name]
            self._texts[name] = feature, json.dumps(described)
        data = _in_storage(array)
        return _EncodedColumn(data, pa.field("", data.type), origin, self._texts[name][1], step, len(data))


def _as_arrays(values: Any, feature: Any) -> pa.Array | None:
    """The storage of an `Array2D` or its kin, if the values are arrays of its own dtype and rank."""
    if not isinstance(feature, datasets.Array2D | datasets.Array3D | datasets.Array4D | datasets.Array5D):
        return None
    fits = len(values) and all(
        type(one) is np.ndarray and (one.dtype.name, one.ndim) == (feature.dtype, len(feature.shape))
        for one in values
    )
    return uniform_array(values) if fits else None


def _pickled(name: str, values: Any) -> tuple[pa.Array, Any, str]:
    try:
        return pickled(values), PICKLED, PYTHON
    except Exception as error:
        raise Unmatched(f"column {name!r} has values of several types, and one cannot be pickled") from error


def _sorts_of(values: Any) -> frozenset[str]:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return frozenset([kind_of(values.type)])
    types = set(map(type, values)) if type(values) is list else ()
    return frozenset(
        next((kind for kind, one in _KINDS.items() if issubclass(own, one)), OTHER) for own in types
    )


def _in_storage(array: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    type_ = storage_field(pa.field("", array.type)).type
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return pa.chunked_array([conform(one, type_, Place("")) for one in chunks], type_)


def _kinds(type_: pa.DataType) -> Any:
    """Where a cast keeps these, whether it succeeds seldom depends on the values."""
    if (kind := kind_of(type_)) == LIST:
        return {LIST: _kinds(type_.value_type)}
    if kind == STRUCT:
        return {name: _kinds(type_.field(name).type) for name in sorted(type_.names)}
    return NULL_FEATURE if kind == NULL else kind


def _gives_back(returned: pa.DataType, stored: pa.DataType) -> bool:
    """Whether the stored values, as Python's, are what the function returned."""

    def is_narrow(type_: pa.DataType, *kinds: str) -> bool:
        if inner := inner_fields(type_):
            return any(is_narrow(one.type, *kinds) for one in inner)
        return kind_of(type_) in kinds and type_ not in (pa.int64(), pa.float64())

    return not is_narrow(returned, INT, FLOAT) and not is_narrow(stored, FLOAT)
