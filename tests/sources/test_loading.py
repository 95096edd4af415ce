import os
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import listing, write_arrow

import mapper

TABLE = pa.table({"id": range(100), "text": [f"row {index}" for index in range(100)]})
WRITERS = {
    "file": lambda path, table: write_arrow(path, table, rows_a_batch=7),
    "compressed file": lambda path, table: write_arrow(path, table, rows_a_batch=7, compression="zstd"),
    "stream": lambda path, table: write_arrow(path, table, rows_a_batch=7, stream=True),
    "parquet": lambda path, table: pq.write_table(table, path, row_group_size=30),
}
every_format = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


@every_format
def test_a_file_is_known_by_its_contents_and_read_in_any_order(write, tmp_path, make_pool):
    path = tmp_path / "my data [1].ARROW"
    write(path, TABLE)
    before = listing(tmp_path)
    data = mapper.load(path)
    order = [99, 0, 50, 49, 7, 6, 98]
    assert [data[index]["id"] for index in order] == data[order]["id"] == order
    assert (data.to_arrow(), data.path, listing(tmp_path)) == (TABLE, path, before)
    assert make_pool(shard_size=13).map(lambda row: {"n": row["id"]}, str(path))["n"] == list(range(100))


@every_format
@pytest.mark.parametrize("kept", [0.0, 0.5, 0.999])
def test_a_file_that_was_cut_short_is_refused(write, kept, tmp_path):
    write(path := tmp_path / "data", TABLE)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(mapper.InputError, match=str(path)):
        mapper.load(path)


def test_a_stream_cut_between_two_batches_or_joined_to_another_is_refused(tmp_path):
    whole = write_arrow(tmp_path / "whole", TABLE, stream=True, rows_a_batch=7).read_bytes()
    for content, words in ((whole[:-8], "no end marker"), (whole + whole, "joined")):
        (tmp_path / "data").write_bytes(content)
        with pytest.raises(mapper.InputError, match=words):
            mapper.load(tmp_path / "data")


def test_files_are_listed_once_in_natural_order(tmp_path):
    for number in (10, 2, 1):
        write_arrow(tmp_path / f"part-{number}.arrow", pa.table({"n": [number]}))
    for other in ("README.md", "_SUCCESS", "._part-1.arrow"):
        (tmp_path / other).write_text("not data")
    loaded = [mapper.load(tmp_path), mapper.load(tmp_path / "part-*.arrow")]
    write_arrow(tmp_path / "part-3.arrow", pa.table({"n": [3]}))
    assert [list(data["n"]) for data in loaded] == [[1, 2, 10]] * 2
    assert mapper.load([tmp_path / "part-10.arrow", str(tmp_path / "part-1.arrow")])["n"] == [10, 1]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("missing.parquet", "no file or folder"),
        ("*.parquet", "no file matches"),
        (".", "no data file"),
        (7, "cannot load"),
        ([1], "item 0"),
    ],
)
def test_a_missing_or_unknown_input_is_named(source, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(mapper.InputError, match=words):
        mapper.load(source)


@every_format
def test_a_dataset_gives_the_rows_it_was_opened_with_or_raises(write, tmp_path):
    write(path := tmp_path / "data", TABLE)
    data = mapper.load(path)
    assert data[0]["id"] == 0
    pickled = pickle.dumps(data)
    write(path, TABLE[50:])
    for stale in (data, pickle.loads(pickled)):
        with pytest.raises(mapper.InputError, match="has changed"):
            stale[0]
    assert "has changed" in repr(data)


def test_data_in_memory_gives_the_same_rows_in_every_form():
    rows = [{"a": 1, "b": "x"}, {"a": 2, "b": None}]
    table = pa.Table.from_pylist(rows)
    forms = [
        rows,
        {"a": np.array([1, 2]), "b": ("x", None)},
        table,
        table.to_batches()[0],
        table.to_reader(),
        pd.DataFrame(rows),
    ]
    assert [list(mapper.load(form)) for form in forms] == [rows] * len(forms)
    assert mapper.load(rows).path is None


def test_data_in_memory_is_never_coerced():
    assert list(mapper.load([{"a": 1}, {"a": 0.5, "late": 2}])) == [
        {"a": 1.0, "late": None},
        {"a": 0.5, "late": 2},
    ]
    with pytest.raises(mapper.SchemaError, match="string at row 0 and int64 at row 1"):
        mapper.load({"a": ["007", 7]})
    with pytest.raises(mapper.InputError, match="differ in length"):
        mapper.load({"a": [1], "b": [1, 2]})


def test_a_frame_keeps_its_named_index_its_categories_and_its_nan():
    frame = pd.DataFrame(
        {"key": [5, 6], "kind": pd.Categorical(["u", "v"]), "real": [np.nan, 1.0]}
    ).set_index("key")
    data = mapper.load(frame)
    assert repr(data[0]) == "{'key': 5, 'kind': 'u', 'real': nan}"
    assert pa.types.is_dictionary(data.schema.field("kind").type)
