"""The conversions on their own, with no job around them. The values are drawn with a seed."""

import datetime
import decimal
import functools
import itertools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mapper import SchemaError
from mapper.values import batches, buffers, plain
from mapper.values.columns import PythonColumn
from mapper.values.conform import conform
from mapper.values.copies import is_unchanged, snapshot, thaw
from mapper.values.decode import decode
from mapper.values.facts import Facts
from mapper.values.place import Place
from mapper.values.tables import Rows, SchemaRules, TableBuilder

LEAVES = [
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    st.text(),
    st.binary(),
    st.dates(),
    st.datetimes().map(lambda one: one.replace(fold=0)),  # Without a zone, `fold` means nothing.
]
SHAPES = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        inner.map(lambda one: st.lists(st.none() | one, max_size=3))
        | st.tuples(inner, inner).map(lambda two: st.builds(dict, a=two[0], b=st.none() | two[1]))
    ),
    max_leaves=4,
)
COLUMNS = SHAPES.flatmap(lambda shape: st.lists(st.none() | shape, min_size=1, max_size=8))


def built(values, first_row=0):
    builder = TableBuilder(SchemaRules())
    pieces = builder.add(Rows({"v": PythonColumn(values)}, len(values), first_row.__add__))
    return builder.facts, pieces


@given(COLUMNS)
def test_values_come_back_as_they_went_in(values):
    [array] = built(values)[1][0].columns
    array.validate(full=True)
    assert repr(decode(array, array.type, "python")) == repr(values)


@given(COLUMNS, st.data())
def test_facts_give_one_schema_however_the_rows_are_cut_ordered_and_stored(values, data):
    cuts = sorted({0, len(values), *data.draw(st.lists(st.integers(0, len(values))))})
    parts = [built(values[start:stop], start) for start, stop in itertools.pairwise(cuts)]
    shuffled = data.draw(st.permutations([Facts.unpack(facts.pack()) for facts, _ in parts]))
    schema = SchemaRules().schema(functools.reduce(Facts.merge, shuffled))
    assert schema == SchemaRules().schema(built(values)[0])
    rewritten = [one for _, [piece] in parts for one in batches.conform_in_pieces(piece, schema)]
    assert repr(pa.Table.from_batches(rewritten)["v"].to_pylist()) == repr(values)


@pytest.mark.parametrize(
    ("value", "target"),
    [
        (1.5, pa.int64()),
        (300, pa.int8()),
        (-1, pa.uint64()),
        (1e300, pa.float32()),
        ("7", pa.int64()),
        ("ab", pa.list_(pa.string())),
        ([1, 2, 3], pa.list_(pa.int64(), 2)),
        ({"a": 1, "b": 2}, pa.struct({"a": pa.int64()})),
        (datetime.datetime(2024, 1, 2, 3), pa.date32()),
        (datetime.datetime(2024, 1, 2, microsecond=5), pa.timestamp("s")),
        (decimal.Decimal("1.25"), pa.decimal128(5, 1)),
    ],
    ids=str,
)
def test_a_conversion_that_would_alter_a_value_is_refused(value, target):
    with pytest.raises(SchemaError, match="column 'v'"):
        conform(pa.array([value]), target, Place("v"))


@given(
    st.lists(st.integers(-(2**33), 2**33) | st.floats() | st.booleans() | st.none(), min_size=1, max_size=5)
)
def test_the_quick_way_for_numbers_is_exact_or_declines(values):
    kinds = set(map(type, values))
    array = plain.numbers(values)
    if kinds == {float} or (kinds == {int} and max(map(abs, values)) < 2**31):
        assert array is not None
    assert array is None or (len(kinds) == 1 and repr(array.to_pylist()) == repr(values))


@given(st.lists(st.none() | st.lists(st.integers(0, 9), max_size=3), max_size=20), st.integers(0, 20))
def test_a_slice_of_lists_is_taken_apart_and_put_together(lists, start):
    array = pa.array(lists, pa.list_(pa.int64()))[start:]
    again = buffers.make_list(array.type, *buffers.list_parts(array), buffers.validity(array))
    assert again.to_pylist() == lists[start:]


@given(st.lists(st.text(max_size=200), min_size=1, max_size=30), st.integers(1, 10), st.integers(1, 500))
def test_a_batch_is_cut_within_both_limits_and_loses_no_row(texts, max_rows, max_bytes):
    pieces = list(batches.cut(pa.record_batch({"v": texts}), max_rows, max_bytes))
    assert [text for piece in pieces for text in piece["v"].to_pylist()] == texts
    assert all(len(one) == 1 or (len(one) <= max_rows and one.nbytes <= max_bytes) for one in pieces)


@pytest.mark.parametrize("texts", [["a", None, ""], ["a", "long enough for a buffer of its own"]])
def test_a_compacted_view_column_is_whole(texts):
    batch = batches.compact(pa.record_batch({"v": pa.array(["first", *texts], pa.string_view())})[1:])
    batch.validate(full=True)
    assert (batch["v"].to_pylist(), batches.size_of(batch) < 100) == (texts, True)


def test_copies_share_nothing_that_can_change_and_show_any_change():
    original = {"a": [1, {"b": np.zeros(2)}]}
    given_out = thaw(original, "python")
    snapshot(holder := [original], 0)
    assert is_unchanged(original, given_out, "python")
    assert not is_unchanged(original, {"a": [True, given_out["a"][1]]}, "python")
    original["a"][1]["b"][0] = -0.0
    assert not is_unchanged(original, given_out, "python")
    assert not np.signbit(holder[0]["a"][1]["b"]).any()
