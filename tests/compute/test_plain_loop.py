"""For generated nested values, a map equals a plain loop, however the rows are cut up."""

import math

import numpy as np
import pytest
from helpers import numbers
from hypothesis import given
from hypothesis import strategies as st

import mapper

LEAVES = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-(2**53), 2**53) | st.floats(),
    st.text(st.characters(codec="utf-8"), max_size=5),
    st.binary(max_size=5),
    st.dates(),
    st.lists(st.floats(width=32), max_size=3).map(lambda items: np.array(items, np.float32)),
    st.integers(0, 3).map(lambda rows: np.arange(2 * rows, dtype=np.int16).reshape(rows, 2)),
]
KEYS = st.sampled_from(["a", "b", "é c"])


def containers(inner):
    lists = inner.map(lambda items: st.lists(st.none() | items, max_size=3))
    dicts = st.dictionaries(KEYS, inner, max_size=3).map(
        lambda fields: st.fixed_dictionaries(
            {}, optional={key: st.none() | one for key, one in fields.items()}
        )
    )
    return lists | dicts


SHAPES = st.recursive(st.sampled_from(LEAVES), containers, max_leaves=5)
"""Each is a strategy for values that can share a type."""
AGREEING_ROWS = st.dictionaries(KEYS, SHAPES, min_size=1, max_size=3).flatmap(
    lambda shapes: st.lists(
        st.fixed_dictionaries({}, optional={key: st.none() | one for key, one in shapes.items()}),
        min_size=1,
        max_size=8,
    )
)
ANY_ROWS = st.lists(
    st.dictionaries(KEYS, SHAPES.flatmap(lambda one: one), max_size=2), min_size=1, max_size=4
)


def is_same(found, expected):
    """Allows only what widening may do: fill absent keys with None, and make an int an equal float."""
    if isinstance(expected, dict):
        return expected.keys() <= found.keys() and all(
            is_same(found[key], expected.get(key)) for key in found
        )
    if isinstance(expected, np.ndarray):
        return found.size == expected.size == 0 or (found.dtype, found.shape, found.tobytes()) == (
            expected.dtype,
            expected.shape,
            expected.tobytes(),
        )
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(is_same, found, expected))
    if isinstance(expected, float):
        return type(found) is float and (
            repr(found) == repr(expected) or (math.isnan(found) and math.isnan(expected))
        )
    return found == expected and (
        type(found) is type(expected) or (type(expected), type(found)) == (int, float)
    )


def outcome(pool, rows, batch_size=None):
    def by_batch(batch):
        chosen = [rows[x] for x in batch["x"]]
        return {key: [row.get(key) for row in chosen] for one in chosen for key in one}

    options = {"batched": True, "batch_size": batch_size} if batch_size else {}
    result = pool.map(
        by_batch if batch_size else lambda row: rows[row["x"]], numbers(len(rows)), cache=False, **options
    )
    assert is_same(list(result), [{"x": x, **row} for x, row in enumerate(rows)])
    return result.schema


@pytest.fixture(scope="module")
def pools():
    made = {}
    yield (
        lambda *key: (
            made.get(key)
            or made.setdefault(
                key, mapper.Pool(workers=key[0], shard_size=key[1], progress=False, durable=False)
            )
        )
    )
    for pool in made.values():
        pool.close()


@given(
    AGREEING_ROWS,
    st.sampled_from([0, 0, 0, 1, 3]),
    st.sampled_from([1, 3, "auto"]),
    st.sampled_from([None, None, 2]),
)
def test_a_map_equals_a_plain_loop(pools, rows, workers, shard_size, batch_size):
    whole = outcome(pools(0, 100), rows)
    assert outcome(pools(workers, shard_size), rows, batch_size).equals(whole, check_metadata=True)


@given(ANY_ROWS)
def test_any_values_are_kept_or_refused_under_every_sharding_alike(pools, rows):
    outcomes = []
    for shard_size in (1, 2, 100):
        try:
            outcomes.append(outcome(pools(0, shard_size), rows).serialize().to_pybytes())
        except mapper.SchemaError:
            outcomes.append("refused")
    assert len(set(outcomes)) == 1
