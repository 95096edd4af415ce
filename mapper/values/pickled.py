"""Values that have no Arrow type yet, kept whole until one is chosen for them."""

import pickle
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from .buffers import make_struct

PICKLED_TYPE = pa.struct({"mapper.pickled": pa.large_binary()})


def pickled(values: Iterable[Any]) -> pa.Array:
    data = pa.array(map(pickle.dumps, values), pa.large_binary())
    return make_struct(PICKLED_TYPE, len(data), [data])


def unpickled(array: pa.Array) -> list[Any]:
    return [one and pickle.loads(one) for one in array.flatten()[0].to_pylist()]
