"""`pack`: its arguments, and its jobs."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..compute.keys import only
from ..coordinator.run import Published
from ..corpus.packing import carried_over, count_tokens, counts_schema, pack, pack_whole
from ..corpus.tokens import SEQ_LENGTHS, packed_schema
from ..errors import OptionError
from ..sources.source import Source
from ..sources.views.columns import named_columns
from ..validation import whole_number
from ..values.buffers import numpy_dtype
from ..values.kinds import MAX_SMALL_OFFSET
from ..warning import warn
from .own_jobs import OwnJobs

WINDOW_BYTES, MAX_WINDOWS = 32 << 20, 4096
"""Each window leaves up to a row of tokens, which the caller and every worker hold."""
FITTED_DOCUMENTS = 1 << 14
"""A window with `split=False`. It decides the rows, so it must not depend on how the input is stored."""


class Packing(NamedTuple):
    documents: Source
    length: int
    separator: list[Any] | None
    last: list[Any] | str
    split: bool


def checked_packing(
    source: Source, column: Any, length: Any, separator: Any, last: Any, split: Any
) -> Packing:
    names = named_columns(column, source.schema, "pack")
    if SEQ_LENGTHS.name in names:
        raise OptionError(f"pack makes a column {SEQ_LENGTHS.name!r} of its own. Rename yours first.")
    documents = only(source, names)
    fields = list(packed_schema(documents.schema))[:-1]
    length = whole_number("length", length, 1, MAX_SMALL_OFFSET)
    if not isinstance(split, bool):
        raise OptionError(f"split={split!r} is not valid: it should be True or False.")
    if isinstance(last, str) and last not in ("keep", "drop"):
        raise OptionError(f"last={last!r} is not valid: it should be 'keep', 'drop' or a padding id.")
    if isinstance(last, str) and last == "drop" and not split:
        raise OptionError(
            "with split=False any row may be short, so last='drop' would lose most. Keep or pad them."
        )
    return Packing(
        documents,
        length,
        None if separator is None else _for_each_column("separator", separator, fields),
        last if isinstance(last, str) else _for_each_column("last", last, fields),
        split,
    )


def _for_each_column(argument: str, given: Any, fields: list[pa.Field]) -> list[Any]:
    names = [field.name for field in fields]
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names, given)
    if set(by_name) != set(names):
        raise OptionError(f"{argument} names {list(by_name)}, and needs a value for each of {names}.")
    values = [_fitted(argument, by_name[field.name], field) for field in fields]
    if names[1:] and by_name is not given:
        warn(
            f"{argument}={given!r} goes into every packed column, {names[-1]!r} too. If masks or labels need "
            "another value, give a dict with one for each column."
        )
    return values


def _fitted(argument: str, value: Any, field: pa.Field) -> Any:
    dtype = numpy_dtype(field.type.value_type)
    if dtype.kind == "f":
        fits = isinstance(value, numbers.Real) and not abs(float(value)) > float(np.finfo(dtype).max)
    elif dtype.kind == "b":
        fits = isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)
    else:
        is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
        fits = is_whole and np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max
    if not fits:
        raise OptionError(
            f"{argument} is {value!r} for column {field.name!r}, which holds {dtype}. Give one number of that type, "
            "or a dict with one for each column."
        )
    return dtype.type(value).item()


def packed(packing: Packing, jobs: OwnJobs) -> Published:
    documents, length, separator, last, split = packing
    schema = packed_schema(documents.schema)

    def run(doing: str, fn: Any, schema: pa.Schema, window_rows: int, **more: Any) -> Published:
        arguments = {"length": length, "separator": separator, **more}
        return jobs.publish(
            doing, fn, documents, "windows", schema, batch_size=window_rows, fn_kwargs=arguments
        )

    if not split:
        return run(
            "pack",
            pack_whole,
            schema,
            max(FITTED_DOCUMENTS, length),
            padding=None if last == "keep" else last,
        )
    # A power of two, so that an input which has grown a little has the same windows, and keeps their counts.
    fitting = max(documents.rows * WINDOW_BYTES // max(documents.size, 1), documents.rows // MAX_WINDOWS)
    window_rows, carried = 1 << max(fitting - 1, 0).bit_length(), {}
    if later_windows := range(window_rows, documents.rows, window_rows):
        counts = jobs.opened(
            run("pack, counting", count_tokens, counts_schema(documents.schema), window_rows)
        )
        carried = dict(zip(later_windows, carried_over(counts, length), strict=False))
    return run("pack", pack, schema, window_rows, last=last, carried=carried, rows=documents.rows)
