"""Turn the user's function and the job's options into one callable of a row or a batch."""

import functools
import importlib
import random
import reprlib
import struct
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import xxhash

from mapper_workers.protocol import Context
from mapper_workers.shipping.flows import uses_of_argument

from ..values.tables import UnstorableRow
from .draws import Draws
from .plan import Plan
from .row import Row, fill
from .watcher import Watcher


@dataclass
class Prepared:
    fn: Callable[..., Any]
    watcher: Watcher | None = None
    passes_row_on: bool = False
    """To code that cannot be followed, and may read a dict's storage directly."""
    draws: Draws | None = None
    unused_columns: set[str] = field(default_factory=set)
    """What the worker's tasks have learnt to leave out."""
    seconds: float = 0.0
    """That it took to make."""
    set_up: Any = None
    """What `setup` returned, where calls are made as in `datasets`: the keywords of the format."""
    is_cold: bool = True
    """Until its first call, which may set much up."""


def prepare(load: Callable[[], Any], is_watched: bool, hashed_modules: Collection[str]) -> Prepared:
    """Once a worker: `setup` runs and a class is built here. What they read counts for every row."""
    began_at = time.monotonic()
    watcher, draws = Watcher(hashed_modules) if is_watched else None, Draws()
    try:
        fn, kwargs, *setups = load()
        set_up = next((setup() for setup in filter(None, setups)), None)
        fn = fn(**kwargs) if isinstance(fn, type) else functools.partial(fn, **kwargs) if kwargs else fn
    except BaseException:
        if watcher:
            watcher.close()
        raise
    draws.look_at(fn)
    return Prepared(
        fn, watcher, () in uses_of_argument(fn, 0), draws, seconds=time.monotonic() - began_at, set_up=set_up
    )


def bind(plan: Plan, context: Context) -> Callable[..., Any]:
    """The result takes the row or batch and then, only if `plan.needs_indices`, its indices."""
    prepared: Prepared = context.payload
    rank, names = (None if plan.as_datasets else context.rank,) if plan.with_rank else (), plan.input_columns
    fn, fills = prepared.fn, prepared.passes_row_on and names is None
    if names is None and not rank and plan.seed is None and not fills:
        return fn
    if plan.seed is not None and plan.uses_torch:
        importlib.import_module("torch")  # Or a function that imports it would find its first row unseeded.

    def call(row: Any, indices: Any = None) -> Any:
        if plan.seed is not None:
            _seed_everything(plan.seed, indices[0] if plan.batched else indices)
        if fills and isinstance(row, Row):
            fill(row)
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
