"""Many rows at once are read in pieces from their files, and must be those that Arrow gives."""

import decimal
import gc
import os
import pickle
import random
import struct
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import shards_of, write_arrow

import mapper
from mapper.sources import cursors, source
from mapper.sources.scattered import descriptors, gather, pieces
from mapper.values import batches

ROWS = 90
TEXT, NUMBERS = pa.string(), pa.list_(pa.int16())
TYPES = [
    *map(pa.type_for_alias, ["null", "bool", "int8", "uint64", "float32", "date32", "timestamp[ms]"]),
    *map(pa.type_for_alias, ["string", "large_string", "binary", "large_binary"]),
    pa.decimal128(9, 2),
    pa.binary(3),
    NUMBERS,
    pa.list_(pa.bool_()),
    pa.large_list(pa.list_(TEXT)),
    pa.list_(pa.float64(), 3),
    pa.list_(pa.list_(pa.bool_(), 2)),
    pa.map_(TEXT, NUMBERS),
    pa.struct({"a": TEXT, "b": pa.list_(pa.struct({"c": pa.bool_(), "d": pa.null()}))}),
    pa.struct([]),
]


def random_value(pick, type_, null_share):
    if pa.types.is_null(type_) or pick.random() < null_share:
        return None
    count = pick.choice([0, 1, 2, 11])
    if pa.types.is_map(type_):
        return [(str(key), random_value(pick, type_.item_type, null_share)) for key in range(count)]
    if pa.types.is_struct(type_):
        return {field.name: random_value(pick, field.type, null_share) for field in type_}
    if type_.num_fields:
        count = getattr(type_, "list_size", count)
        return [random_value(pick, type_.value_type, null_share) for _ in range(count)]
    if pa.types.is_fixed_size_binary(type_):
        return pick.randbytes(3)
    if "string" in str(type_) or "binary" in str(type_):
        return "".join(pick.choices("aé🙂\0", k=count))
    number = pick.randrange(100)
    return number > 50 if type_ == pa.bool_() else decimal.Decimal(number) if "dec" in str(type_) else number


def random_table(seed):
    """Its first and last batches have no nulls, and so no bitmaps."""
    pick = random.Random(seed)
    shares = [0.3 * (20 < row < 60) for row in range(ROWS)]
    columns = [pa.array([random_value(pick, type_, share) for share in shares], type_) for type_ in TYPES]
    columns.append(pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(ROWS * 6.0).reshape(ROWS, 2, 3)))
    return pa.table(columns, [f"c{number}" for number in range(len(columns))])


@pytest.fixture
def no_mapping(monkeypatch):
    """Rows that are not read in pieces are an error."""
    return lambda: monkeypatch.delattr(source.BatchSource, "by_batch")


def assert_takes(data, table, seed=0):
    pick, expected = random.Random(seed), table.to_pylist()
    for count in (1, 3, 32, 200):
        indices = pick.choices(range(len(data)), k=count)
        found = data.with_format("arrow")[indices]
        found.validate(full=True)
        assert found.schema.equals(data.schema, check_metadata=True)
        assert found.to_pylist() == [expected[index] for index in indices]


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"COPIED_BYTES": 0},
        {"COPIED_BYTES": 3000},
        {"COPIED_BYTES": 0, "LARGE_READ_BYTES": 0, "MAX_EAGER_CELLS": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("stream", [False, True])
def test_every_type_reads_as_arrow_reads_it(tmp_path, monkeypatch, no_mapping, stream, limits):
    for name, value in limits.items():
        monkeypatch.setattr(pieces, name, value)
    table = random_table(len(limits))
    data = mapper.load(write_arrow(tmp_path / "a.arrow", table, stream=stream, rows_a_batch=17))
    no_mapping()
    assert_takes(data, table)


def test_views_of_many_files_are_read_with_few_open(tmp_path, monkeypatch, no_mapping):
    table = random_table(0).select(["c2", "c7", "c13"])
    files = [mapper.load(write_arrow(tmp_path / f"{n}.arrow", table[n : n + 6])) for n in range(0, ROWS, 6)]
    order = np.random.default_rng(3).permutation(ROWS)
    whole = mapper.concat(files)
    beside = mapper.concat(
        [whole.shuffle(3).select_columns(["c13", "c2"]), whole.select_columns("c7")], axis=1
    )
    view = mapper.concat([beside.select(range(80, 5, -2)), whole.select(range(7, 50)), whole.select([])])
    shuffled = table.take(order).set_column(1, "c7", table["c7"])
    expected = pa.concat_tables([shuffled.take(list(range(80, 5, -2))), table[7:50]])
    gc.collect()  # Or the files of other tests may be closed meanwhile.
    monkeypatch.setattr(gather, "MAX_FILES_AT_ONCE", 4)
    monkeypatch.setattr(descriptors, "MAX_KEPT", len(descriptors._all_kept) + 3)
    counts, pread = [], os.pread
    monkeypatch.setattr(pieces, "COPIED_BYTES", 0)
    monkeypatch.setattr(
        os, "pread", lambda *given: counts.append(len(os.listdir("/dev/fd"))) or pread(*given)
    )
    before = len(os.listdir("/dev/fd"))
    no_mapping()
    assert_takes(view.rename_columns({"c2": "n"}), expected.rename_columns({"c2": "n"}))
    assert (max(counts), len(os.listdir("/dev/fd"))) == (before + 3 + 4, before)


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_a_layered_result_is_read_in_pieces_even_after_its_layers_move(pool, monkeypatch, no_mapping, room):
    monkeypatch.setattr(pieces, "COPIED_BYTES", room)
    monkeypatch.setattr(batches, "LOOSE_BYTES", 2000)
    monkeypatch.setattr(batches, "RUN_BYTES", 100)
    rows = [{"x": x, "text": str(x) * 100} for x in range(200)]
    first = pool.map(lambda row: {"twice": 2 * row["x"]}, rows)
    data = pool.map(lambda row: {"list": [row["x"]] * 3}, pool.filter(lambda row: row["x"] % 7, first))
    kept = [{**row, "twice": 2 * row["x"], "list": [row["x"]] * 3} for row in rows if row["x"] % 7]
    table, pickled = pa.Table.from_pylist(kept), pickle.dumps(data)
    for view, expected in ((data, table), (data.select_columns(["list", "text"]), table.select([3, 1]))):
        assert [view[start : start + 50] for start in (0, 33, 150)] == [
            expected[start : start + 50].to_pydict() for start in (0, 33, 150)
        ]
    assert_takes(data, table)
    assert pickle.dumps(data) == pickled
    assert data.path
    assert_takes(data, table)
    twice = mapper.concat([data, data.shuffle(0)])
    no_mapping()
    assert_takes(data, table)
    assert_takes(
        twice, pa.concat_tables([table, table.take(np.random.default_rng(0).permutation(len(kept)))])
    )


@pytest.mark.parametrize(
    "columns",
    [
        [pa.array(["a", "b", None] * 5).dictionary_encode()] * 2,
        [pa.array(words * 7).dictionary_encode() for words in (["a", "b"], ["b", "c"])],
        [pa.array([zero, 1.0] * 7).dictionary_encode() for zero in (0.0, -0.0)],
        [pa.array(["a", "long enough to lie apart"] * 7, pa.string_view())] * 2,
        [pa.array([[1], [2, 3]] * 7, pa.list_view(pa.int8()))] * 2,
    ],
    ids=["one dictionary", "two", "two zeros", "text view", "list view"],
)
def test_dictionaries_and_views_keep_their_values(tmp_path, columns):
    tables = [pa.table({"v": column}) for column in columns]
    data = mapper.load([write_arrow(tmp_path / f"{n}.arrow", table) for n, table in enumerate(tables)])
    expected = pa.concat_tables(tables).to_pylist()
    for indices in ([1, 0], [len(data) - 2, len(data) - 1], [0, len(data) - 1, 3]):
        assert repr(data.__getitems__(indices)) == repr([expected[index] for index in indices])


def test_parquet_is_read_in_pieces_once_unpacked_and_is_still_watched(tmp_path, monkeypatch, no_mapping):
    monkeypatch.setattr(cursors, "MIN_WASTED_BYTES", 0)
    pq.write_table(table := pa.table({"x": range(9000)}), path := tmp_path / "a.parquet")
    data = mapper.load(path)
    for _ in range(5):
        assert data[[8999, 0]] == {"x": [8999, 0]}
    with monkeypatch.context() as patch:
        patch.delattr(source.BatchSource, "by_batch")
        assert_takes(data, table)
    os.utime(path, (1, 1))
    with pytest.raises(mapper.InputError, match="has changed"):
        data[[5, 1]]


@pytest.mark.parametrize("column", ["x", "text"])
@pytest.mark.parametrize("change", ["cut", "rewritten", "replaced", "removed"])
def test_an_input_that_changes_between_two_batches_is_refused(tmp_path, change, column):
    old, new = (pa.table({"x": range(n, n + ROWS), "text": [str(n) * 100] * ROWS}) for n in (0, 1))
    data = mapper.load(path := write_arrow(tmp_path / "a.arrow", old, rows_a_batch=17)).select_columns(column)
    assert_takes(data, old.select([column]))
    other = write_arrow(path if change == "rewritten" else tmp_path / "b", new, rows_a_batch=17)
    os.utime(other, (1, 1))
    if change == "cut":
        os.truncate(path, 10)
    elif change == "replaced":
        other.replace(path)
    elif change == "removed":
        path.unlink()
    with pytest.raises(mapper.InputError, match=r"a\.arrow"):
        data.__getitems__([80, 3])


def test_a_shard_that_is_cut_is_refused_and_one_that_is_removed_still_reads(tmp_path):
    table = pa.table({"text": [str(row) * 100 for row in range(ROWS)]})
    cut, removed = (mapper.load(table).save(tmp_path / name) for name in "ab")
    for data, change in ((cut, lambda path: os.truncate(path, 10)), (removed, os.unlink)):
        assert_takes(data, table)
        change(*shards_of(data.path))
    assert_takes(removed, table)
    with pytest.raises(mapper.CorruptDataError, match="10 bytes"):
        cut[[80, 3]]


@pytest.mark.parametrize("bad", [-1, 5, 1 << 30])
@pytest.mark.parametrize("values", [["x" * 111] * 4, [["x" * 111] * 4]], ids=["text", "nested"])
def test_damaged_offsets_are_an_error(tmp_path, values, bad):
    path = write_arrow(tmp_path / "a.arrow", pa.table({"v": values}))
    path.write_bytes(path.read_bytes().replace(struct.pack("2i", 111, 222), struct.pack("2i", 111, bad)))
    with pytest.raises(mapper.InputError, match=r"a\.arrow.*offsets"):
        mapper.load(path)[list(range(len(values)))]


def test_threads_share_a_dataset_that_is_still_learning_its_files(tmp_path):
    tables = [pa.table({"text": [f"{n + row:0100}" for row in range(50)]}) for n in range(0, 1500, 50)]
    data = mapper.load(
        [write_arrow(tmp_path / f"{n}.arrow", one, rows_a_batch=5) for n, one in enumerate(tables)]
    )
    orders, found = [random.Random(seed).sample(range(1500), 1500) for seed in range(4)], {}

    def read(seed):
        found[seed] = [int(one) for n in range(0, 1500, 10) for one in data[orders[seed][n : n + 10]]["text"]]

    threads = [threading.Thread(target=read, args=[seed]) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict(enumerate(orders))


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
@pytest.mark.parametrize("item", ["int8", "uint64", "float16", "float32", "float64", "date32", "bool"])
def test_long_lists_are_the_python_values_that_arrow_gives(kind, item):
    count, item = 1200, pa.type_for_alias(item)
    items = pa.Array.from_buffers(item, count, [None, pa.py_buffer(random.Random(0).randbytes(8 * count))])
    items = pa.array(range(count), item) if item == pa.date32() else items
    with_null = pa.concat_arrays([items[:500], pa.nulls(1, item), items[501:]])
    make = pa.ListArray if kind is pa.list_ else pa.LargeListArray
    for values, hidden in (
        (items[7:], None),
        (with_null, None),
        (items, pa.array([False, False, True, False])),
    ):
        table = pa.table({"v": make.from_arrays([3, 300, 300, 700, 1100], values, mask=hidden)})
        data = mapper.load(table)
        assert repr((list(data), data[1:])) == repr((table.to_pylist(), table[1:].to_pydict()))
