"""The same calls through `datasets` and through this package. docs/from-datasets.md lists the differences."""

import itertools

import datasets
import numpy as np
import pytest

import mapper

datasets.disable_progress_bars()

COLUMNS = {
    "x": list(range(7)),
    "s": list("abcdefg"),
    "tags": [[1], [], [2, 3], None, [4], [5], [6]],
    "meta": [{"k": 1.5}] * 7,
}


def edit(row):
    row["x"] += 1
    del row["meta"]
    return row


ROW_CALLS = [
    (lambda row: {"y": row["x"] * 2, "s": row["s"].upper()}, {}),
    (lambda row: {"x": -row["x"], "nested": {"a": [row["tags"]]}}, {}),
    (lambda row: {**row, "y": None if row["x"] % 2 else 0.5}, {}),
    (lambda row: None, {}),
    (edit, {}),
    (lambda row, index, rank: {"index": index}, {"with_indices": True, "with_rank": True}),
    (lambda s, x, times: {"t": s * x * times}, {"input_columns": ["s", "x"], "fn_kwargs": {"times": 2}}),
    (lambda row: {"s": len(row["s"])}, {"remove_columns": ["s", "meta"]}),
    (lambda row: {"n": len(row["s"])}, {"remove_columns": "s"}),
]
BATCH_CALLS = [
    (lambda batch: {"y": [len(batch["x"])] * len(batch["x"])}, {}),
    (lambda batch, rows: {"first": [rows[0]] * len(rows)}, {"with_indices": True}),
    (
        lambda batch: {"tag": [tag for tags in batch["tags"] for tag in tags or ()]},
        {"remove_columns": list(COLUMNS)},
    ),
    (lambda batch: {name: values[::2] for name, values in batch.items()}, {}),
    (lambda x: {"y": [value / 2 for value in x]}, {"input_columns": "x"}),
]
FILTERS = [
    (lambda row: row["x"] % 2 == 0, {}),
    (lambda row: False, {}),
    (
        lambda s, index, limit: s < "f" and index > limit,
        {"input_columns": "s", "with_indices": True, "fn_kwargs": {"limit": 1}},
    ),
    (lambda batch: [x != batch["x"][0] for x in batch["x"]], {"batched": True, "batch_size": 3}),
]
CALLS = [
    *(("map", *call) for call in ROW_CALLS),
    *(
        ("map", fn, {**options, "batched": True, "batch_size": size})
        for (fn, options), size in itertools.product(BATCH_CALLS, (3, 1000))
    ),
    *(("filter", *call) for call in FILTERS),
]


@pytest.mark.parametrize(("method", "fn", "options"), CALLS)
def test_the_same_call_gives_the_same_rows_and_types(shardings, method, fn, options):
    theirs = datasets.Dataset.from_dict(COLUMNS).shuffle(seed=0)
    ours, theirs = (
        getattr(shardings[2], method)(fn, theirs, **options),
        getattr(theirs, method)(fn, **options),
    )
    assert list(ours) == list(theirs)
    assert {field.name: field.type for field in ours.schema} == {
        field.name: field.type for field in theirs.features.arrow_schema
    }


@pytest.mark.parametrize(
    ("format", "fn"),
    [
        ("numpy", lambda batch: {"y": batch["x"] * 2}),
        ("arrow", lambda table: table.append_column("y", table["x"])),
        ("pandas", lambda frame: frame.assign(y=frame["x"] + 1)),
    ],
)
def test_formats_and_splits_agree(shardings, format, fn):
    splits = datasets.Dataset.from_dict({"x": COLUMNS["x"]}).train_test_split(seed=0).with_format(format)
    ours, theirs = shardings[2].map(fn, splits, batched=True), splits.map(fn, batched=True)
    assert {name: one.with_format(None)[:] for name, one in ours.items()} == {
        name: one.with_format(None)[:] for name, one in theirs.items()
    }


def outcome(run):
    try:
        return repr(list(run()))
    except Exception as error:
        return "SchemaError" if isinstance(error, mapper.SchemaError) else "error"


def change_in_place(row):
    row["x"] = 9


DIFFERENCES = {
    "a late key": (
        lambda row: {"p": 1, **({"q": 2} if row["x"] else {})},
        {},
        "[{'x': 0, 'p': 1, 'q': None}, {'x': 1, 'p': 1, 'q': 2}]",
    ),
    "None for some rows": (lambda row: {"y": 1} if row["x"] else None, {}, "SchemaError"),
    "changes in place": (change_in_place, {}, "[{'x': 9}, {'x': 9}]"),
    "text beside bytes": (lambda row: {"y": b"a" if row["x"] else "a"}, {}, "SchemaError"),
    "a label as text": (lambda row: {"x": str(row["x"])}, {}, "[{'x': '0'}, {'x': '1'}]"),
    "arrays": (
        lambda row: {"x": np.zeros(1, np.uint8)},
        {},
        "[{'x': array([0], dtype=uint8)}, {'x': array([0], dtype=uint8)}]",
    ),
}


@pytest.mark.parametrize(("fn", "options", "expected"), DIFFERENCES.values(), ids=DIFFERENCES)
def test_deliberate_differences(shardings, fn, options, expected):
    data = datasets.Dataset.from_dict({"x": [0, 1]})
    assert (
        outcome(lambda: shardings[1].map(fn, data, **options))
        == expected
        != outcome(lambda: data.map(fn, **options))
    )
