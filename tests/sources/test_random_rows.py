"""Rows taken at random are read without the mapping, and must be those that Arrow gives."""

import os
import random

import pyarrow as pa
import pytest
from helpers import shards_of, write_arrow

import mapper

ROWS = 60
EXTREMES = {
    **{f"int{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 0] for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": [2**bits - 1, 1] for bits in (8, 16, 32, 64)},
    **{name: [0.1, -0.0, float("nan"), float("-inf")] for name in ("float32", "float64")},
    **{name: ["", "a\0b", "\ufeffé🙂", "x" * 5000] for name in ("string", "large_string")},
    **{name: [b"", b"\xff\0"] for name in ("binary", "large_binary")},
    "bool": [True, False],
}


def plain_table():
    choose = random.Random(0).choices
    return pa.table(
        {
            f"{name}{nulls}": pa.array(choose(values + nulls, k=ROWS), pa.type_for_alias(name))
            for name, values in EXTREMES.items()
            for nulls in ([], [None])
        }
    )


def at_random(data):
    order = random.Random(1).sample(range(len(data)), len(data)) * 2
    return order, [data[row] for row in order]


@pytest.mark.parametrize("stream", [False, True])
def test_every_plain_type_reads_as_arrow_reads_it(tmp_path, stream):
    table = plain_table()
    data = mapper.load(write_arrow(tmp_path / "a.arrow", table, stream=stream, rows_a_batch=17))
    view = mapper.concat([data.select(range(5, 40)), data.save(tmp_path / "saved")])
    expected = table.to_pylist()[5:40] + table.to_pylist()
    order, rows = at_random(view)
    assert repr(rows) == repr([expected[row] for row in order])
    assert sum(view._source.peek(row) is not None for row in order) > len(order) / 2


@pytest.mark.parametrize(
    "column",
    [pa.array(range(ROWS), pa.timestamp("s")), pa.array(["a", "b"] * 30).dictionary_encode()],
    ids=["time", "codes"],
)
def test_a_type_that_is_only_stored_as_numbers_is_not_read_as_them(tmp_path, column):
    data = mapper.load(write_arrow(tmp_path / "a.arrow", pa.table({"v": column}), rows_a_batch=17))
    order, rows = at_random(data)
    assert rows == [{"v": column[row].as_py()} for row in order]


@pytest.mark.parametrize("change", ["cut", "rewritten", "replaced", "removed"])
def test_an_input_that_changes_between_two_rows_is_refused(tmp_path, change):
    path, other = tmp_path / "a.arrow", pa.table({"x": range(1, ROWS + 1)})
    data = mapper.load(write_arrow(path, pa.table({"x": range(ROWS)}), rows_a_batch=17))
    os.utime(write_arrow(tmp_path / "b", other, rows_a_batch=17), (1, 1))
    at_random(data)
    if change == "cut":
        os.truncate(path, 10)
    elif change == "rewritten":
        os.utime(write_arrow(path, other, rows_a_batch=17), (1, 1))
    elif change == "replaced":
        (tmp_path / "b").replace(path)
    else:
        path.unlink()
    for row in range(ROWS):
        with pytest.raises(mapper.InputError, match=r"a\.arrow"):
            data[row]


def test_an_open_shard_that_is_removed_still_gives_its_rows(tmp_path):
    data = mapper.load({"x": range(ROWS)}).save(tmp_path / "saved")
    before = at_random(data)
    for shard in shards_of(data.path):
        shard.unlink()
    assert at_random(data) == before
