"""Types widen across rows, and no value changes on the way."""

import collections
import datetime as dt
import enum
import json
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import numbers, returning, shards_of, write_arrow

import mapper

UTC = dt.timezone.utc
NOON = dt.datetime(2020, 1, 1, 12)
both_orders = pytest.mark.parametrize("step", [1, -1])


@both_orders
@pytest.mark.parametrize(
    ("values", "type_"),
    [
        ([None, "x"], pa.string()),
        ([None, None], pa.null()),
        ([[], [{"k": 1}]], pa.list_(pa.struct({"k": pa.int64()}))),
        ([1, 0.5], pa.float64()),
        ([2**53, 0.5], pa.float64()),
        ([[1], [None], [0.5], None], pa.list_(pa.float64())),
        ([1, 2**63], pa.uint64()),
        ([True, None], pa.bool_()),
        (["é😀", "a\0", ""], pa.string()),
        ([b"\xff", None], pa.binary()),
        ([np.float32(0.1), None], pa.float32()),
        ([np.float32(0.5), 0.1], pa.float64()),
        ([np.int8(1), np.uint16(300)], pa.int64()),
        ([Decimal("1.5"), Decimal("100.125")], pa.decimal128(6, 3)),
        ([dt.date(1, 1, 1), None], pa.date32()),
        ([dt.time(1, 2, 3, 4), None], pa.time64("us")),
        ([dt.timedelta(days=-1), None], pa.duration("us")),
        ([NOON, pd.Timestamp(1)], pa.timestamp("ns")),
        ([NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), None], pa.timestamp("us", "Asia/Tokyo")),
        ([NOON.replace(tzinfo=ZoneInfo("Asia/Tokyo")), NOON.replace(tzinfo=UTC)], pa.timestamp("us", "UTC")),
        ([uuid.UUID(int=5), None], pa.uuid()),
        ([{}, None], pa.struct([])),
    ],
    ids=str,
)
def test_types_widen_and_values_stay(mapped, values, type_, step):
    result = mapped(*returning(*values[::step]))
    assert result.schema.field("v").type == type_
    assert result["v"] == values[::step]


def test_struct_fields_that_appear_late_are_null_before(mapped):
    result = mapped(*returning({"n": 2, "s": "x"}, {"n": 0.5, "t": 7}))
    assert repr(list(result["v"])) == repr([{"n": 2.0, "s": "x", "t": None}, {"n": 0.5, "s": None, "t": 7}])


def test_a_column_that_appears_late_is_null_before(mapped):
    result = mapped(lambda row: [{"p": 1}, {"p": 2, "q": 9}, {"a": 1, "q": 8}][row["x"]], numbers(3))
    assert list(result[:].items())[1:] == [("p", [1, 2, None]), ("q", [None, 9, 8]), ("a", [None, None, 1])]


def test_subclasses_and_tuples_are_stored_as_their_plain_values(mapped):
    colour, level = enum.Enum("Colour", {"RED": "red"}, type=str), enum.IntEnum("Level", {"HIGH": 3})
    result = mapped(
        lambda row: {"v": {"c": colour.RED, "l": level.HIGH, "t": (1, 2), "r": range(2), "n": pd.NA}},
        numbers(1),
    )
    assert result[0]["v"] == {"c": "red", "l": 3, "t": [1, 2], "r": [0, 1], "n": None}


@both_orders
@pytest.mark.parametrize(
    ("values", "words"),
    [
        (["007", 7], ["string", "int64"]),
        ([True, 7], ["bool", "int64"]),
        ([True, 0.5], ["bool", "double"]),
        (["a", b"a"], ["string", "binary"]),
        (["ab", ["a"]], ["string", "list"]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "double"]),
        ([-1, 2**63], ["int64", "uint64"]),
        ([NOON, NOON.date()], ["timestamp", "date32"]),
        ([NOON, NOON.replace(tzinfo=UTC)], ["timestamp[us]", "tz=UTC"]),
        ([{"k": [1]}, {"k": ["1"]}], ["'v.k[]'", "int64", "string"]),
        ([Decimal(1), 0.5], ["decimal", "double"]),
    ],
    ids=str,
)
def test_values_that_cannot_share_a_type_name_the_column_the_types_and_the_rows(refused, values, words, step):
    refused(*returning(*values[::step]), "'v", "row 0", "row 1", *words)


@pytest.mark.parametrize(
    "items",
    [
        [0, -1, 2**31 - 1, -(2**31), 105],
        [1, 2**31, -(2**31) - 1, 2**63 - 1],
        [1, 2**63],
        [1, None, 3],
        [1, 0.5],
        [0.5, 1],
        [0.5, -0.0, float("inf"), float("nan"), 5e-324],
        [1, enum.IntEnum("Level", {"HIGH": 3}).HIGH, np.int64(4)],
        [0.5, np.float64(0.25), np.float32(2)],
    ],
    ids=str,
)
def test_numbers_keep_their_values_alone_and_in_lists(mapped, items):
    kind = float if any(isinstance(one, float) for one in items) else int
    plain = [None if one is None else kind(one) for one in items]
    assert repr(list(mapped(*returning(*items))["v"])) == repr(plain)
    result = mapped(*returning([], items, tuple(items[:1]), [], items[::-1], []))
    assert repr(list(result["v"])) == repr([[], plain, plain[:1], [], plain[::-1], []])


@pytest.mark.parametrize(
    ("items", "word"),
    [
        ([1, True], "bool"),
        ([0.5, False], "bool"),
        # These take as many bytes in `marshal` as numbers would.
        ([1, ""], "string"),
        ([1, []], "list"),
        ([0.5, "abcd"], "string"),
        ([1, True, b"iiii"], "no type holds both"),
    ],
    ids=str,
)
def test_another_type_among_numbers_is_noticed(refused, items, word):
    refused(*returning(*items), word)
    refused(*returning([], items, items[:1]), "'v[]'", word)


def test_a_subclass_of_tuple_among_lists_of_ints_keeps_its_items(mapped):
    span = collections.namedtuple("Span", "start stop")
    result = mapped(lambda _: {"v": [[1, 2, 3], span(4, 5)]}, numbers(2), batched=True)
    assert result["v"] == [[1, 2, 3], [4, 5]]


def test_a_list_that_contains_itself_is_refused_in_a_batch(refused):
    def fn(batch):
        items = [1]
        items.append(items)
        return {"v": [items]}

    refused(fn, numbers(1), "nested", batched=True)


@pytest.mark.parametrize(
    ("old", "usual", "last", "type_"),
    [
        (pa.field("v", pa.int8()), 1, 300, pa.int64()),
        (pa.field("v", pa.int8(), nullable=False), 1, None, pa.int8()),
        (pa.field("v", pa.list_(pa.field("item", pa.int8(), False))), [1], [1, None], pa.list_(pa.int8())),
    ],
    ids=str,
)
def test_one_late_value_widens_a_type_that_had_settled(mapped, old, usual, last, type_):
    values = [usual] * 5 + [last]
    table = pa.table([range(6), [usual] * 6], schema=pa.schema([("x", pa.int64()), old]))
    result = mapped(lambda batch: {"v": [values[x] for x in batch["x"]]}, table, batched=True, batch_size=2)
    assert (result.schema.field("v").type, result["v"]) == (type_, values)


def test_a_late_int_beyond_floats_conflicts_with_a_type_that_had_settled(refused):
    values = [0.5, 1, 2, 2**53, 2**53 + 1]
    fn = lambda batch: {"v": [values[x] for x in batch["x"]]}  # noqa: E731
    refused(fn, numbers(5), str(2**53 + 1), "row 4", batched=True, batch_size=1)


def test_a_conflict_names_the_true_rows_inside_a_batch(refused):
    fn = lambda batch: {"v": [[str(x)] if x == 13 else [x] for x in batch["x"]]}  # noqa: E731
    refused(fn, numbers(20), "string at row 13", batched=True, batch_size=10)


def test_a_conflict_stops_the_job_as_soon_as_it_is_known(make_pool, calls):
    def fn(row):
        calls.add(row["x"])
        return {"v": "text" if row["x"] == 1 else 1}

    with pytest.raises(mapper.SchemaError):
        make_pool(workers=1, shard_size=1).map(fn, numbers(50))
    assert calls.seen() == [0, 1]


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: {1, 2}, ["set", "sort"]),
        (object, ["object"]),
        (lambda: 1j, ["complex"]),
        (lambda: 2**64, ["64 bits"]),
        (lambda: "\ud800", ["surrogate"]),
        (lambda: {1: "a"}, ["key 1", "pa.map_"]),
        (lambda: [1, "a"], ["int64", "string"]),
        (lambda: Decimal("NaN"), ["NaN"]),
        (lambda: dt.time(1, tzinfo=UTC), ["zone"]),
        (lambda: json.loads("[" * 70 + "]" * 70), ["nested"]),
        (cyclic, ["itself"]),
    ],
)
def test_a_value_that_cannot_be_stored_names_its_row(refused, make, words):
    refused(lambda row: {"v": make() if row["x"] == 2 else None}, numbers(4), "row 2", "'v", *words)


@pytest.mark.parametrize(
    ("old", "new", "keeps"),
    [
        (pa.int32(), [1, None], True),
        (pa.int8(), [1, 300], pa.int64()),
        (pa.uint8(), [1, -1], pa.int64()),
        (pa.int64(), ["0", "1"], pa.string()),
        (pa.float32(), [0.5, 2], True),
        (pa.float32(), [0.5, 0.1], pa.float64()),
        (pa.float32(), [1, 2], pa.int64()),
        (pa.float64(), [np.float32(1), np.float32(2)], pa.float32()),
        (pa.large_string(), ["a", "b"], True),
        (pa.string_view(), ["a" * 20, None], True),
        (pa.string(), [None, None], True),
        (pa.binary(2), [b"ab", b"abc"], pa.binary()),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b"], True),
        (pa.timestamp("s"), [NOON, NOON], True),
        (pa.timestamp("s"), [NOON, NOON.replace(microsecond=1)], pa.timestamp("us")),
        (pa.decimal128(10, 2), [Decimal("1.5"), Decimal(7)], True),
        (pa.large_list(pa.int16()), [[1], []], True),
        (pa.list_(pa.int16(), 2), [[1, 2], None], True),
        (pa.list_(pa.int16(), 2), [[1, 2], [3]], pa.list_(pa.int16())),
        (pa.map_(pa.string(), pa.int8()), [[("a", 1)], []], True),
        (pa.struct({"a": pa.int8(), "b": pa.int8()}), [{"a": 1}, {"a": 2}], pa.struct({"a": pa.int8()})),
    ],
    ids=str,
)
def test_an_overwritten_column_keeps_its_type_and_metadata_where_the_values_fit(mapped, old, new, keeps):
    field = pa.field("v", old, metadata={"unit": "m"})
    table = pa.table([[0, 1], pa.nulls(2, old)], schema=pa.schema([("x", pa.int64()), field]))
    result = mapped(lambda row: {"v": new[row["x"]]}, table)
    assert result.schema.field("v").equals(
        field if keeps is True else pa.field("v", keeps), check_metadata=True
    )
    assert result["v"] == new


def test_a_column_overwritten_in_some_rows_widens_with_the_others(mapped, refused):
    table = pa.table(
        {"x": pa.array([0, 1, 2, 3], pa.int16()), "items": pa.array([[], [1], [], None], pa.list_(pa.int8()))}
    )
    assert (
        repr(mapped(lambda row: {"x": 0.5} if row["x"] == 2 else {}, table)[:]["x"]) == "[0.0, 1.0, 0.5, 3.0]"
    )
    assert mapped(lambda row: {"items": ["a"]} if row["items"] else {}, table)["items"] == [
        [],
        ["a"],
        [],
        None,
    ]
    refused(lambda row: {"x": "two"} if row["x"] == 2 else {}, table, "int16", "string at row 2")


def test_a_required_column_becomes_nullable_only_if_it_gets_a_null(mapped):
    table = pa.table({"x": [0, 1, 2]}, schema=pa.schema([pa.field("x", pa.int64(), nullable=False)]))
    assert not mapped(lambda row: {"x": row["x"] + 1}, table).schema.field("x").nullable
    assert mapped(lambda row: {"x": row["x"] or None}, table).schema.field("x").nullable
    assert mapped(lambda row: (row["x"] or row.clear(), None)[1], table)["x"] == [None, 1, 2]


def test_a_small_dictionary_gives_way_to_more_values_than_it_can_number(make_pool):
    table = pa.table({"v": pa.array(["a"] * 300, pa.dictionary(pa.int8(), pa.string()))})
    for shard_size in (100, 300):
        result = make_pool(shard_size=shard_size).map(
            lambda row, i: {"v": str(i)}, table, with_indices=True, cache=False
        )
        assert (result.schema.field("v").type, result["v"]) == (pa.string(), list(map(str, range(300))))


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"batched": True, "format": "arrow"}])
def test_dictionaries_too_large_to_meet_in_one_file_are_kept(make_pool, tmp_path, options):
    type_ = pa.dictionary(pa.int8(), pa.string())
    table = pa.table(
        {"v": pa.chunked_array([pa.array([f"{p}{i}" for i in range(100)], type_) for p in "abc"])}
    )
    path = write_arrow(tmp_path / "in.arrow", table, stream=True)
    result = make_pool(shard_size=1000).map(lambda batch: None, path, **options)
    assert result.schema == table.schema
    assert [
        v for shard in shards_of(result.path) for v in pa.ipc.open_file(shard).read_all()["v"].to_pylist()
    ] == table["v"].to_pylist()


def test_values_handed_back_keep_their_bytes(mapped):
    table = pa.table({"t": pa.array([1, 1001], pa.time64("ns")), "j": pa.array(["{}", "[1]"], pa.json_())})
    for batched in (False, True):
        assert mapped(lambda row: {**row}, table, batched=batched).to_arrow() == table


def test_metadata_follows_the_columns_that_it_describes(mapped):
    features = {
        "label": {"_type": "ClassLabel", "names": ["no", "yes"]},
        "x": {"_type": "Value", "dtype": "int64"},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}}), "source": "test"}
    table = pa.table({"label": [0, 1], "x": [5, 6]}, metadata=metadata)
    assert (
        mapped(lambda row: {"label": 1 - row["label"], "new": 1}, table).schema.metadata
        == table.schema.metadata
    )
    changed = mapped(lambda row: {"label": str(row["label"])}, table)
    assert changed["label"] == ["0", "1"]
    assert list(json.loads(changed.schema.metadata[b"huggingface"])["info"]["features"]) == ["x"]
    assert changed.schema.metadata[b"source"] == b"test"


@pytest.mark.parametrize(
    ("type_", "values", "expected"),
    [
        (pa.int8(), [1, 2.0, None], [1, 2, None]),
        (pa.float32(), [0.1, 2**60], [float(np.float32(0.1)), 2.0**60]),
        (pa.decimal128(30, 2), [2**70, 1, Decimal("0.5")], [2**70, 1, Decimal("0.5")]),
        (pa.list_(pa.float16(), 2), [[1, 0.5], np.array([2.0, 3.0]), None], [[1, 0.5], [2, 3], None]),
        (pa.list_(pa.list_(pa.int8())), [np.eye(2, dtype=int), [[1]]], [[[1, 0], [0, 1]], [[1]]]),
        (pa.map_(pa.int64(), pa.string()), [{1: "a"}, {}, [(2, "b")]], [[(1, "a")], [], [(2, "b")]]),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), [{"a": 1}], [{"a": 1, "b": None}]),
        (pa.dictionary(pa.int32(), pa.string()), ["a", "b", "a"], ["a", "b", "a"]),
        (pa.json_(), ["{}", None], ["{}", None]),
    ],
    ids=str,
)
def test_declared_types_are_used(mapped, type_, values, expected):
    result = mapped(*returning(*values), schema={"v": type_})
    assert (result.schema.field("v").type, result["v"]) == (type_, expected)


@pytest.mark.parametrize(
    ("type_", "value"),
    [
        (pa.int64(), 1.5),
        (pa.int64(), True),
        (pa.int64(), "7"),
        (pa.int64(), float("nan")),
        (pa.int8(), 300),
        (pa.string(), 7),
        (pa.bool_(), 1),
        (pa.float32(), 1e300),
        (pa.decimal128(5, 1), Decimal("0.25")),
        (pa.list_(pa.string()), "abc"),
        (pa.list_(pa.int8(), 2), [1]),
        (pa.list_(pa.int8()), np.array([0.5])),
        (pa.struct({"a": pa.int8()}), {"a": 1, "extra": 2}),
        (pa.date32(), NOON),
        (pa.timestamp("s"), NOON.replace(microsecond=1)),
        (pa.timestamp("us"), NOON.replace(tzinfo=UTC)),
        (pa.fixed_shape_tensor(pa.int8(), [2]), np.zeros(3, np.int8)),
    ],
    ids=str,
)
def test_a_declared_type_never_alters_a_value(refused, type_, value):
    refused(*returning(None, value), "row 1", "'v", schema={"v": type_})


def test_a_declared_required_column_refuses_none(refused):
    refused(
        *returning(1, None),
        "row 1",
        "not nullable",
        schema=pa.schema([pa.field("v", pa.int8(), nullable=False)]),
    )


def test_a_declared_type_converts_a_column_that_the_function_leaves(mapped):
    assert mapped(lambda row: None, numbers(3), schema={"x": pa.uint8()}).schema == pa.schema(
        {"x": pa.uint8()}
    )


def test_a_declared_column_that_never_comes_is_pointed_out(pool):
    with pytest.warns(UserWarning, match="scroe"):
        assert pool.map(lambda row: {"score": 1}, numbers(1), schema={"scroe": pa.int8()})[0] == {
            "x": 0,
            "score": 1,
            "scroe": None,
        }


@pytest.mark.parametrize("output", [None, "out"])
def test_adding_a_schema_after_a_conflict_keeps_the_finished_shards(make_pool, calls, tmp_path, output):
    def fn(row):
        calls.add(row["x"])
        return {"v": [2**60, 1, 0.5, 2.5][row["x"]]}

    pool, output = make_pool(workers=1, shard_size=1), output and tmp_path / output
    with pytest.raises(mapper.SchemaError):
        pool.map(fn, numbers(4), output=output)
    assert calls.take() == [0, 1, 2]
    with pytest.raises(mapper.SchemaError, match="row 2"):
        pool.map(fn, numbers(4), output=output, schema={"v": pa.int64()})
    assert calls.take() == [2]
    assert pool.map(fn, numbers(4), output=output, schema={"v": pa.float64()})["v"] == [
        2.0**60,
        1.0,
        0.5,
        2.5,
    ]
    assert calls.take() == [3]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda n: "x" * n, lambda n: ["y" * (n // 2)] * 2], ids=["strings", "lists"]
)
def test_a_batch_of_more_than_two_gigabytes_is_stored_whole(make_pool, make):
    pool = make_pool(workers=1)
    result = pool.map(lambda batch: {"v": [make(2**28) for _ in batch["x"]]}, numbers(9), batched=True)
    assert "large" not in str(result.schema)
    assert all(value == make(2**28) for value in result["v"])
    sizes = pool.map(lambda batch: {"n": [len(batch["v"])] * 9}, result, batched=True, batch_size=9)
    assert sizes["n"] == [9] * 9


@pytest.mark.slow
def test_one_value_of_more_than_two_gigabytes_makes_its_column_large(make_pool):
    result = make_pool(workers=1).map(lambda row: {"v": b"x" * (2**31 * row["x"] + 1)}, numbers(2))
    assert (result.schema.field("v").type, list(map(len, result["v"]))) == (pa.large_binary(), [1, 2**31 + 1])


def test_keys_that_are_data_are_refused_unless_declared_a_map(shardings):
    fn, data = (lambda row: {"v": {f"id {row['x']}": 1}}), numbers(50_000)
    with pytest.raises(mapper.SchemaError, match=r"more than 2,000 different keys.*pa\.map_"):
        shardings[1].map(fn, data)
    assert shardings[1].map(fn, data, schema={"v": pa.map_(pa.string(), pa.int8())})[-1]["v"] == [
        ("id 49999", 1)
    ]
