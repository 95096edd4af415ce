"""Whatever can be stored is written to Parquet that pyarrow, `datasets`, Polars and DuckDB read, and so do we."""

import datetime
import decimal
import uuid

import datasets
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mapper

NOON = datetime.datetime(2020, 1, 2, 12)
INDIA = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
LEAVES = [
    # A declared type or None, and values.
    (None, [None]),
    (None, [{}]),
    (None, [True, False]),
    (None, [-(2**63), 7]),
    (None, [2**64 - 1]),
    (None, [0.5, float("inf")]),
    (None, ["", "é"]),
    (None, [b"", b"\xff"]),
    (None, [uuid.UUID(int=7)]),
    (None, [decimal.Decimal("1.50")]),
    (None, [decimal.Decimal("1" * 45 + ".5")]),
    (None, [NOON, NOON.replace(microsecond=1)]),
    (None, [NOON.replace(tzinfo=INDIA)]),
    (None, [NOON.date()]),
    (None, [NOON.time()]),
    (None, [datetime.timedelta(microseconds=5)]),
    (None, [np.float16(1.5)]),
    (None, [np.arange(3, dtype="f4"), np.zeros(0, "f4")]),
    (None, [np.arange(6, dtype="i2").reshape(2, 3), np.ones((1, 1), "i2")]),
    (None, [np.zeros((0, 3)), np.ones((1, 2))]),
    (None, [np.ones((1, 2, 2), bool)]),
    (None, [np.array([1 + 2j])]),
    (None, [np.array([[1 + 2j]])]),
    (None, [np.array([["a", "bc"]])]),
    (None, [np.array(["2020-01-01"], "M8[D]")]),
    (None, [Image.new("L", (2, 1), 9)]),
    (pa.fixed_shape_tensor(pa.float32(), [2, 1]), [np.ones((2, 1), "f4")]),
    (pa.fixed_shape_tensor(pa.int8(), [2]), [np.ones(2, "i1")]),
    (pa.list_(pa.int8(), 2), [[1, 2]]),
    (pa.list_(pa.int8(), 0), [[]]),
    (pa.large_list(pa.large_string()), [["a"], []]),
    (pa.list_view(pa.int8()), [[1]]),
    (pa.map_(pa.string(), pa.int64()), [{"a": 1}, {}]),
    (pa.dictionary(pa.int8(), pa.string()), ["a", "b"]),
    (pa.string_view(), ["a"]),
    (pa.binary(2), [b"ab"]),
    (pa.decimal32(5, 1), [decimal.Decimal("1.5")]),
    (pa.decimal128(5, -2), [decimal.Decimal("100")]),
    (pa.date64(), [NOON.date()]),
    (pa.json_(), ['{"a": 1}']),
    (mapper.ClassLabel(["cat", "dog"]), [1, -1]),
    (mapper.Json(), [{"a": [1, "b"]}, "c", 2]),
]
if not hasattr(datasets, "Json"):
    LEAVES = [(type_, values) for type_, values in LEAVES if type_ not in (pa.json_(), mapper.Json())]


def in_list(shape):
    type_, values = shape
    return type_ and [type_], st.lists(st.none() | values, max_size=2)


def in_dict(shape):
    type_, values = shape
    return type_ and {"k": type_}, st.fixed_dictionaries({"k": st.none() | values})


SHAPES = st.recursive(
    st.sampled_from([(type_, st.sampled_from(values)) for type_, values in LEAVES]),
    lambda inner: inner.map(in_list) | inner.map(in_dict),
    max_leaves=3,
)
COLUMNS = SHAPES.flatmap(
    lambda shape: st.tuples(st.just(shape[0]), st.lists(st.none() | shape[1], min_size=3, max_size=3))
)


def exact(value):
    """Everything about a value, as something that `==` compares."""
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(exact, value))
    if isinstance(value, np.ndarray):
        return str(value.dtype), value.shape, value.tolist()
    return (
        (value.mode, value.size, value.tobytes())
        if isinstance(value, Image.Image)
        else (type(value), str(value))
    )


def shared(value):
    """Without what readers spell differently: they parse JSON or not, and DuckDB gives durations as numbers."""
    if isinstance(value, dict):
        return {key: shared(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(shared, value))
    return value // datetime.timedelta(microseconds=1) if isinstance(value, datetime.timedelta) else value


def check_export(columns, folder):
    schema = {name: type_ for name, (type_, _) in columns.items() if type_}
    data = mapper.load({name: values for name, (_, values) in columns.items()}, schema=schema)
    data.to_parquet(path := folder / f"{uuid.uuid4()}.parquet")
    back = mapper.load(path)
    assert exact(list(back)) == exact(list(data))
    expected = shared(pq.read_table(path).to_pylist())
    theirs = datasets.Dataset.from_parquet(str(path), cache_dir=str(folder))
    assert shared(theirs.with_format("arrow")[:].to_pylist()) == expected
    assert len(list(theirs)) == len(data)
    assert shared(pl.read_parquet(path).to_dicts()) == expected
    assert shared(pa.table(duckdb.read_parquet(str(path))).to_pylist()) == expected
    return expected, theirs


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    datasets.disable_progress_bars()
    return tmp_path_factory.mktemp("exports")


@pytest.mark.parametrize("gap", [[], [None]], ids=["full", "with None"])
def test_every_type(folder, gap):
    check_export(
        {f"c{n}": (type_, (values * 3)[:3] + gap) for n, (type_, values) in enumerate(LEAVES)}, folder
    )


@given(st.lists(COLUMNS, min_size=4, max_size=8))
def test_nested_types(folder, columns):
    check_export({f"c{n}": column for n, column in enumerate(columns)}, folder)


def test_others_get_arrays_as_lists_and_features_as_their_own(folder):
    columns = {
        "grid": (None, [np.eye(2), None]),
        "tags": ([mapper.ClassLabel(["a", "b"])], [["b"], []]),
        "photo": (mapper.Image("RGB"), [Image.new("L", (2, 1)), None]),
    }
    rows, theirs = check_export(columns, folder)
    assert [row["grid"] for row in rows] == list(theirs["grid"]) == [[[1, 0], [0, 1]], None]
    assert (theirs.features["tags"].feature.names, theirs[0]["photo"].mode) == (["a", "b"], "RGB")


def test_bytes_of_a_fixed_size_are_written_plainly_and_come_back(tmp_path):
    mapper.load({"hash": [b"ab", None]}, schema={"hash": pa.binary(2)}).to_parquet(
        path := tmp_path / "a.parquet"
    )
    assert pq.read_schema(path).types == [pa.binary()]
    assert mapper.load(path).schema.types == [pa.binary(2)]


def test_a_column_that_another_program_has_changed_is_left_as_it_is(tmp_path):
    mapper.load({"id": [uuid.UUID(int=1)], "grid": [np.eye(2)]}).to_parquet(tmp_path / "a.parquet")
    table = pq.read_table(tmp_path / "a.parquet")
    pq.write_table(table.set_column(1, "grid", [["null"]]), tmp_path / "b.parquet")
    assert mapper.load(tmp_path / "b.parquet")[0] == {"id": uuid.UUID(int=1), "grid": "null"}
