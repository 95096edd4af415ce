"""Turn the user's function and the job's options into one callable of a row or a batch."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable
from typing import Any

from ..values.tables import UnstorableRow
from ..workers.protocol import Context
from .spec import CallSpec, Payload


def bind(spec: CallSpec, context: Context) -> Callable[..., Any]:
    """The result takes the row or batch and then, only under `with_indices`, its indices."""
    fn, kwargs = Payload(*context.payload)
    if kwargs:
        fn = functools.partial(fn, **kwargs)
    rank = (context.rank,) if spec.with_rank else ()
    if (names := spec.input_columns) is not None:
        return lambda row, *indices: fn(*[row[name] for name in names], *indices, *rank)
    return (lambda row, *indices: fn(row, *indices, *rank)) if rank else fn


def wrong_return(value: Any, *, batched: bool) -> UnstorableRow:
    wanted = (
        "a dict of columns, an Arrow table, a DataFrame" if batched else 'a dict such as {"name": value},'
    )
    return UnstorableRow(
        f"the function returned {type(value).__name__} ({reprlib.repr(value)}). It must return {wanted} or None."
    )
