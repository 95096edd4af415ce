"""What the function gets, and how what it returns joins the row."""

import copy
import functools
import json
import pickle
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import numbers, write_arrow

import mapper
from mapper.values.copies import snapshot

ROWS = [
    {"a": 1, "b": "x", "tags": ["p"]},
    {"a": 2, "b": "y", "tags": []},
    {"a": 3, "b": "z", "tags": ["q", "r"]},
]


def test_old_columns_keep_their_place_and_new_ones_follow(mapped):
    result = mapped(lambda row: {"z": 0, "b": row["b"].upper(), "c": row["a"] + 1}, ROWS)
    assert result.column_names == ["a", "b", "tags", "z", "c"]
    assert result[2] == {"a": 3, "b": "Z", "tags": ["q", "r"], "z": 0, "c": 4}


@pytest.mark.parametrize("returns_row", [False, True])
def test_changes_made_in_place_count(mapped, returns_row):
    def edit(row):
        row["c"] = row.pop("a") * 2
        if row["tags"]:
            row["tags"].append("!")
        return row if returns_row else None

    assert mapped(edit, ROWS)[:] == {
        "b": ["x", "y", "z"],
        "tags": [["p", "!"], [], ["q", "r", "!"]],
        "c": [2, 4, 6],
    }


def test_a_change_in_place_that_compares_equal_still_counts(mapped):
    def edit(row):
        row["v"][0] = float(row["v"][0])

    assert mapped(edit, {"v": [[1], [2]]}).schema.field("v").type == pa.list_(pa.float64())


def test_changes_in_place_count_in_a_batch(mapped):
    def edit(batch):
        batch["a"][0] = 0
        batch["tags"][0].append("!")
        del batch["b"]

    result = mapped(edit, ROWS, batched=True, batch_size=2)
    assert result[:] == {"a": [0, 2, 0], "tags": [["p", "!"], [], ["q", "r", "!"]]}


@pytest.mark.parametrize("none_rows", [{0}, {1, 2}])
@pytest.mark.parametrize("options", [{}, {"batched": True, "batch_size": 1}])
def test_none_for_only_some_rows_names_the_row_and_filter(refused, none_rows, options):
    def fn(row):
        return None if np.ravel(row["x"])[0] in none_rows else {"y": row["x"]}

    refused(fn, numbers(3), "None for row", "filter", **options)


def test_a_buffer_that_the_function_reuses_is_stored_as_it_was(mapped):
    @functools.cache
    def buffers():
        return np.zeros(2, np.int32), [], {}

    def fill(row):
        array, items, result = buffers()
        array[:] = row["x"]
        items[:] = [{"k": row["x"]}]
        result.update(array=array, items=items)
        return result

    result = mapped(fill, numbers(4))
    assert [array.tolist() for array in result["array"]] == [[x, x] for x in range(4)]
    assert result["items"] == [[{"k": x}] for x in range(4)]


def test_an_array_that_can_still_be_reached_in_any_way_is_stored_as_it_was(mapped):
    kept = functools.cache(lambda: {"whole": np.zeros(2), "bytes": bytearray(16), "weak": []})

    def fill(row):
        state, x = kept(), row["x"]
        state["whole"][:] = np.frombuffer(state["bytes"])[:] = x
        for earlier in state["weak"]:
            if (array := earlier()) is not None:
                array[:] = -1
        fresh = np.full(2, float(x))
        state["weak"].append(weakref.ref(fresh))
        view, wrapped = state["whole"].reshape(2), np.frombuffer(state["bytes"])
        return {"view": view, "wrapped": wrapped, "weak": fresh, "deep": {"in": (state["whole"],)}}

    rows = [[*row.pop("deep")["in"], *row.values()] for row in mapped(fill, numbers(4), remove_columns="x")]
    assert [np.unique(arrays).tolist() for arrays in rows] == [[0], [1], [2], [3]]


def test_an_array_that_the_function_lets_go_of_is_not_copied():
    made = []

    def new():
        made.append((array := np.zeros(4)).ctypes.data)
        return array

    snapshot(holder := [{"plain": new(), "deep": [(new().reshape(2, 2),)]}], 0)
    assert [holder[0]["plain"].ctypes.data, holder[0]["deep"][0][0].ctypes.data] == made


@pytest.mark.parametrize("method", ["map", "filter"])
def test_a_row_stays_its_own_when_it_is_kept_or_changed(make_pool, method):
    readers, seen = [], []

    def answer(verdict):
        return {"y": 1} if method == "map" else verdict

    def keeps(row):
        readers.append(lambda: row["x"])
        return answer(True)

    def changes(row):
        seen.append(row["x"])
        row["x"] = -1
        return answer(True)

    def changes_unseen(row):
        seen.append(row["x"])
        dict.update(row, x=-1)
        return answer(True)

    for fn in (keeps, changes, changes_unseen):
        getattr(make_pool(workers=0, shard_size=100), method)(fn, numbers(6))
    assert [read() for read in readers] + seen == [*range(6)] * 3


def test_a_buffer_that_a_batched_function_reuses_is_stored_as_it_was(mapped):
    buffer = functools.cache(lambda: np.zeros(1))

    def fill(batch):
        buffer()[:] = batch["x"]
        return {"flat": buffer(), "nested": [buffer()]}

    result = mapped(fill, numbers(4), batched=True, batch_size=1)
    assert result["flat"] == [0, 1, 2, 3]
    assert [array.tolist() for array in result["nested"]] == [[0], [1], [2], [3]]


def test_the_row_acts_as_a_dict(mapped):
    def probe(row):
        plain = {"a": row["a"], "b": row["b"], "tags": list(row["tags"])}
        copies = [
            dict(row),
            {**row},
            row.copy(),
            copy.deepcopy(row),
            pickle.loads(pickle.dumps(row)),
            {} | row,
            row | {},
        ]
        return {
            "ok": [
                isinstance(row, dict),
                all(type(one) is dict and one == plain for one in copies),
                row == plain and plain == row,
                json.loads(json.dumps(row)) == plain,
                repr(row) == repr(plain),
                (list(row), list(row.values()), list(row.items()))
                == (list(plain), list(plain.values()), list(plain.items())),
                (len(row), "a" in row, row.get("nope", 5), row.get("a"), row.setdefault("a", 0))
                == (3, True, 5, plain["a"], plain["a"]),
                "{a}{b}".format(**row) == "{a}{b}".format_map(row) == f"{plain['a']}{plain['b']}",
                pd.DataFrame([row]).to_dict("records") == [plain],
            ]
        }

    assert mapped(probe, ROWS)["ok"] == [[True] * 9] * 3


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda row: {"n": len(row["b"])}, ["a", "n"]),
        (lambda row: row, ["a"]),
        (lambda row: row["tags"].clear(), ["a"]),
        (lambda row: row.update(b=row["b"]), ["a", "b"]),
        (lambda row: {"tags": row["tags"]}, ["a", "tags"]),
        (lambda row: {**row}, ["a", "b", "tags"]),
    ],
)
@pytest.mark.parametrize("batched", [False, True])
def test_removed_columns_stay_only_if_assigned_or_returned(mapped, fn, expected, batched):
    wrapped = (lambda batch: {"n": batch["b"]}) if batched and "n" in expected else fn
    result = mapped(wrapped, ROWS, remove_columns=["b", "tags"], batched=batched)
    assert result.column_names == expected
    for name in set(expected) - {"n"}:
        assert result[name] == [row[name] for row in ROWS]


def test_removing_every_column_keeps_the_rows(mapped):
    assert list(
        mapped(lambda row: {"y": 1} if row["x"] == 2 else {}, numbers(3), remove_columns="x")["y"]
    ) == [None, None, 1]
    assert list(mapped(lambda row: {}, numbers(3), remove_columns="x")) == [{}, {}, {}]


def test_arguments_come_in_order(make_pool):
    def fn(b, a, index, rank, *, scale):
        return {"seen": f"{b}{a * scale}@{index}", "rank": rank}

    options = {
        "input_columns": ["b", "a"],
        "with_indices": True,
        "with_rank": True,
        "fn_kwargs": {"scale": 10},
    }
    result = make_pool(shard_size=1).map(fn, ROWS, **options)
    assert result["seen"] == ["x10@0", "y20@1", "z30@2"]
    assert set(result["rank"]) == {0, 1}


def test_batches_lie_on_one_grid_whatever_the_shards(mapped):
    result = mapped(
        lambda batch, rows: {"first": [rows[0]] * len(rows)},
        numbers(8),
        batched=True,
        batch_size=3,
        with_indices=True,
    )
    assert result["first"] == [0, 0, 0, 3, 3, 3, 6, 6]


@pytest.mark.parametrize(("row_bytes", "rows", "expected"), [(10, 2500, 1000), (900_000, 50, 32)])
def test_the_automatic_batch_size_follows_the_size_of_rows(pool, row_bytes, rows, expected):
    result = pool.map(
        lambda batch: {"n": [len(batch["s"])]},
        {"s": ["x" * row_bytes] * rows},
        batched=True,
        remove_columns="s",
    )
    assert result[0] == {"n": expected}
    assert sum(result["n"]) == rows


@pytest.mark.parametrize("kept", [{4, 5}, set()])
def test_a_batch_may_keep_no_row(mapped, kept):
    result = mapped(
        lambda batch: {"x": [x for x in batch["x"] if x in kept]}, numbers(8), batched=True, batch_size=2
    )
    assert result[:] == {"x": sorted(kept)}
    assert result.schema == pa.schema({"x": pa.int64()})


def test_a_batch_may_return_more_rows(mapped):
    result = mapped(
        lambda b: {"tag": [tag for tags in b["tags"] for tag in tags]},
        ROWS,
        batched=True,
        batch_size=2,
        remove_columns=["a", "b", "tags"],
    )
    assert result[:] == {"tag": ["p", "q", "r"]}


def test_an_input_column_left_at_the_old_length_is_refused(refused):
    refused(
        lambda batch: {"y": batch["x"] * 2},
        numbers(4),
        "'y' has 4",
        "'x' has 2",
        "remove_columns",
        batched=True,
        batch_size=2,
    )


@pytest.mark.parametrize("value", [7, "text", [1], (1, 2), True])
def test_a_wrong_return_value_is_named(refused, value):
    refused(lambda row: value, numbers(1), "row 0", f"returned {type(value).__name__}", "dict")


@pytest.mark.parametrize("value", ["ab", 7, None, {"k": [1, 2]}, np.float32(1)])
def test_a_batch_column_must_have_a_value_for_each_row(refused, value):
    refused(lambda batch: {"y": value}, numbers(2), "'y'", "for each row", batched=True)


def test_a_returned_table_replaces_the_batch(mapped):
    def fn(table):
        return pa.table({"double": pc.multiply(table["a"], 2).cast(pa.int8()), "b": table["b"]}).filter(
            pc.field("b") != "y"
        )

    result = mapped(fn, ROWS, batched=True, batch_size=1, format="arrow")
    assert result.to_arrow() == pa.table({"double": pa.array([2, 6], pa.int8()), "b": ["x", "z"]})


@pytest.mark.parametrize(
    ("format", "fn", "expected"),
    [
        ("arrow", lambda t: t.append_column("c", t["a"]).slice(0, 1), ["a", "tags", "c"]),
        ("arrow", lambda t: pa.table({"b": t["b"]}), ["b"]),
        ("arrow", lambda t: {"c": t["b"]}, ["a", "tags", "c"]),
        ("pandas", lambda f: f.assign(c=f["a"]).head(1), ["a", "tags", "c"]),
        ("pandas", lambda f: f.assign(b=f["b"].str.lower()), ["a", "b", "tags"]),
        ("pandas", lambda f: pd.DataFrame({"b": f["b"]}), ["b"]),
        ("pandas", lambda f: {"c": f["b"]}, ["a", "tags", "c"]),
    ],
)
def test_a_table_loses_removed_columns_unless_it_made_them_anew(shardings, format, fn, expected):
    result = shardings[1].map(fn, ROWS, batched=True, format=format, remove_columns="b")
    assert result.column_names == expected
    assert not any(field.metadata for field in result.schema)


def test_pandas_changes_no_type_on_the_way_through(mapped):
    table = pa.table(
        {
            "id": pa.array([2**60 + 1, None, 3]),
            "real": pa.array([float("nan"), None, 1.5], pa.float32()),
            "flag": [True, None, False],
            "text": ["a", None, "c"],
            "items": pa.array([[1], None, []], pa.list_(pa.int16())),
            "when": pa.array([1, 2, None], pa.timestamp("ms", "Asia/Tokyo")),
            "day": pa.array([1, None, 3], pa.date32()),
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
        }
    )
    for fn, rows in (
        (lambda frame: frame, table),
        (lambda frame: frame[frame["kind"] == "u"], table.take([0, 2])),
    ):
        result = mapped(fn, table, batched=True, batch_size=2, format="pandas").to_arrow()
        assert result.schema == table.schema
        assert repr(result.to_pylist()) == repr(rows.to_pylist())


def test_a_frame_changed_in_place_counts(mapped):
    def edit(frame):
        frame.loc[0, "a"] = 9
        frame["c"] = frame["a"] / 2

    result = mapped(edit, ROWS, batched=True, format="pandas")
    assert (result["a"], result["c"]) == ([9, 2, 3], [4.5, 1.0, 1.5])


def test_the_result_keeps_the_datasets_format(pool):
    data = mapper.load(numbers(2))
    assert (
        type(pool.map(lambda row: {"t": type(row["x"]).__name__}, data.with_format("numpy"))[0]["x"])
        is np.int64
    )
    assert pool.map(lambda row: {"t": type(row["x"]).__name__}, data, format="numpy")[0] == {
        "x": 0,
        "t": "int64",
    }


def test_a_column_that_is_never_read_is_never_converted(mapped):
    beyond_python = pa.array([2**62, 0], pa.timestamp("s"))
    table = pa.table({"x": [1, 2], "when": beyond_python})
    with mapper.Pool(workers=0, progress=False) as pool:
        assert pool.map(lambda row: {"y": row["x"]}, table).to_arrow()["when"] == table["when"]
        with pytest.warns(UserWarning, match="1 row failed"):
            result = pool.map(lambda row: {"year": row["when"].year}, table, on_error="skip")
    assert (result["year"], result.failures[0].row) == ([1970], 0)


def test_rows_of_many_small_input_batches_keep_their_order_and_types(make_pool, tmp_path):
    table = pa.table(
        {
            "x": range(700),
            "label": pa.array(["a", "b", None, "c"] * 175).dictionary_encode(),
            "view": pa.array([f"text of row {x}" for x in range(700)], pa.string_view()),
        }
    )
    path = write_arrow(tmp_path / "small.arrow", table, rows_a_batch=2)
    pool = make_pool(workers=0, shard_size=10**6)
    result = pool.map(lambda row, index: {"y": row["x"] + index}, path, with_indices=True)
    assert result["y"] == list(range(0, 1400, 2))
    kept = result.remove_columns("y").to_arrow()
    assert (kept.schema, kept.to_pylist()) == (table.schema, table.to_pylist())


def test_an_empty_input_gives_an_empty_result_with_its_schema(mapped):
    table = pa.table({"x": pa.array([], pa.int8()), "gone": pa.array([], pa.string())})
    result = mapped(lambda row: 1 / 0, table, remove_columns="gone", schema={"y": pa.string()})
    assert len(result) == 0
    assert result.schema == pa.schema({"x": pa.int8(), "y": pa.string()})
