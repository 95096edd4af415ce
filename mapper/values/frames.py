"""pandas DataFrames to and from columns, without pandas' habit of turning ints with gaps into floats."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import OptionError
from .copies import is_unchanged, thaw
from .decode import decode_column
from .hashing import key_of
from .kinds import CONTAINERS, NUMBERS, is_encoded, kind_of

try:
    import pandas as pd
except ImportError as error:
    raise OptionError('the "pandas" format needs pandas: pip install pandas') from error


def to_frame(
    table: pa.Table, fields: dict[str, pa.Field], in_job: bool = False
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The frame, and for each column what `is_as_given` needs to tell later if it was changed."""
    series, originals = {}, {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        type_ = fields[name].type
        if kind_of(type_) in CONTAINERS:
            originals[name] = decode_column(column, type_, "python")
            series[name] = pd.Series(
                np.fromiter(thaw(originals[name], "python", in_job), object, len(column)), dtype=object
            )
        elif kind_of(type_) in NUMBERS and column.null_count and not is_encoded(type_):
            series[name] = column.to_pandas(types_mapper=pd.ArrowDtype)
        elif pa.types.is_run_end_encoded(type_):
            series[name] = pd.Series(column.to_pylist(), dtype=object)
        else:
            series[name] = column.to_pandas()
    return pd.DataFrame(series, index=pd.RangeIndex(table.num_rows), copy=True), {**series, **originals}


def is_as_given(original: Any, series: pd.Series) -> bool:
    """Stricter than `equals`: 1 is not True, nor 0.0 the same as -0.0."""
    if isinstance(original, list):
        return is_unchanged(original, series.tolist(), "python")
    if series.dtype != original.dtype or len(series) != len(original):
        return False
    if series.dtype == np.dtype(object):
        return all(map(operator.is_, series.to_numpy(), original.to_numpy()))
    if isinstance(series.dtype, np.dtype):
        return bool(series.to_numpy().tobytes() == original.to_numpy().tobytes())
    now, before = pa.array(series.array), pa.array(original.array)
    return bool(now.type == before.type and (key_of([now], True) == key_of([before], True)).all())


def series_of(frame: pd.DataFrame) -> dict[Any, pd.Series]:
    """A named index, such as `groupby` leaves, counts as columns. An unnamed one does not."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(levels)
    if frame.columns.has_duplicates:
        raise ValueError(
            f"the DataFrame has two columns named {frame.columns[frame.columns.duplicated()][0]!r}"
        )
    return dict(frame.items())


class TrackedFrame(pd.DataFrame):  # type: ignore[misc]
    """Remembers which columns were assigned, through the frames derived from it too."""

    _metadata = ["assigned_columns"]  # noqa: RUF012
    assigned_columns: frozenset[Any] = frozenset()

    @property
    def _constructor(self) -> type[TrackedFrame]:
        return TrackedFrame

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        names = key if isinstance(key, list) else [key]
        self.assigned_columns |= {name for name in names if isinstance(name, str)}
