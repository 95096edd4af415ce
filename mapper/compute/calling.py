"""Turn the user's function and the job's options into one callable of a row or a batch."""

import functools
import importlib
import random
import reprlib
import struct
import sys
from collections.abc import Callable
from typing import Any

import xxhash

from mapper_workers.protocol import Context

from ..values.tables import UnstorableRow
from .plan import Plan


def prepare(payload: Any) -> Callable[..., Any]:
    """Once a worker: a class is built here."""
    fn, kwargs = payload
    if isinstance(fn, type):
        return fn(**kwargs)  # type: ignore[no-any-return]
    return functools.partial(fn, **kwargs) if kwargs else fn


def bind(plan: Plan, context: Context) -> Callable[..., Any]:
    """The result takes the row or batch and then, only if `plan.needs_indices`, its indices."""
    fn: Callable[..., Any] = context.payload
    rank, names = (context.rank,) if plan.with_rank else (), plan.input_columns
    if names is None and not rank and plan.seed is None:
        return fn
    if plan.seed is not None and plan.uses_torch:
        importlib.import_module("torch")  # Or a function that imports it would find its first row unseeded.

    def call(row: Any, indices: Any = None) -> Any:
        if plan.seed is not None:
            _seed_everything(plan.seed, indices[0] if plan.batched else indices)
        values = (row,) if names is None else [row[name] for name in names]
        return fn(*values, *([indices] if plan.with_indices else ()), *rank)

    return call


def _seed_everything(seed: int, row: int) -> None:
    from numpy import random as numpy_random

    digest = xxhash.xxh3_128_digest(f"{seed} {row}".encode())
    random.seed(digest)
    numpy_random.seed(struct.unpack("<4I", digest))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(int.from_bytes(digest[:8], "little"))


def wrong_return(value: Any, wanted: str) -> UnstorableRow:
    return UnstorableRow(
        f"the function returned {type(value).__name__} ({reprlib.repr(value)}). It must return {wanted}."
    )
