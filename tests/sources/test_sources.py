"""Folders, splits, other libraries' data, and the ways out."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, write_arrow
from PIL import Image

import mapper


def write_files(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f'{{"n": {number}}}\n')
    return folder


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "train_2.jsonl", "dev.jsonl", "notes.md"],
        [
            "data/train-00000-of-00002.jsonl",
            "data/train-00001-of-00002.jsonl",
            "data/validation-00000-of-00001.jsonl",
        ],
        ["train/2.jsonl", "train/10.jsonl", "validation/0.jsonl"],
    ],
)
def test_splits_are_found_by_file_or_folder_names(tmp_path, names):
    folder = write_files(tmp_path / "my [data]", names)
    assert {name: list(one["n"]) for name, one in mapper.load_splits(folder).items()} == {
        "train": [0, 1],
        "validation": [2],
    }
    assert mapper.load(folder, split="validation")["n"] == [2]
    assert len(mapper.load(folder / "**/*.jsonl")) == 3
    for options, words in (({}, "split="), ({"split": "trian"}, "Did you mean 'train'")):
        with pytest.raises(mapper.InputError, match=words):
            mapper.load(folder, **options)


def test_splits_may_be_named_by_hand(tmp_path):
    write_files(tmp_path, ["a.jsonl", "b.jsonl"])
    splits = mapper.load_splits({"one": tmp_path / "a.jsonl", "both": str(tmp_path / "*.jsonl")})
    assert (splits["one"]["n"], splits["both"]["n"]) == ([0], [0, 1])


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (["a.jsonl", "b.csv"], "file_format="),
        (["a.jsonl", "more/b.jsonl"], "pattern"),
        (["year=1/a.jsonl", "more/b.jsonl"], "both in partitions"),
    ],
)
def test_a_folder_that_could_mean_several_things_is_refused(tmp_path, names, words):
    with pytest.raises(mapper.InputError, match=words):
        mapper.load(write_files(tmp_path, names))


def test_files_of_different_schemas_and_formats_widen(tmp_path):
    pq.write_table(pa.table({"n": pa.array([1], pa.int32()), "a": ["x"]}), tmp_path / "1.parquet")
    write_arrow(tmp_path / "2.arrow", pa.table({"b": [True], "n": [0.5]}))
    assert mapper.load(tmp_path / "*")[:] == {"n": [1, 0.5], "a": ["x", None], "b": [None, True]}
    write_arrow(tmp_path / "3.arrow", pa.table({"n": ["007"]}))
    with pytest.raises(mapper.SchemaError, match=r"1\.parquet and .*3\.arrow"):
        mapper.load(tmp_path / "*")


def test_columns_and_schema(tmp_path):
    pq.write_table(pa.table({"a": [1, 300], "b": ["x", "y"], "c": [1, 2]}), path := tmp_path / "t.parquet")
    for source in (path, pq.read_table(path), pq.read_table(path).to_pydict()):
        data = mapper.load(source, columns=["c", "b"], schema={"c": pa.float32()})
        assert (data.to_arrow(), data.path) == (
            pa.table({"c": pa.array([1, 2], pa.float32()), "b": ["x", "y"]}),
            None,
        )
        with pytest.raises(mapper.SchemaError, match="'a'"):
            mapper.load(source, schema={"a": pa.int8()})[:]
        for options in ({"columns": ["z"]}, {"schema": {"z": pa.int8()}}):
            with pytest.raises(mapper.InputError, match="'z'"):
                mapper.load(source, **options)


def test_polars_and_duckdb_go_in_and_out(pool):
    rows = [{"x": x, "s": f"a longer string, number {x}"} for x in range(5)]
    for source in (
        pl.DataFrame(rows),
        duckdb.sql("select range as x, 'a longer string, number ' || range as s from range(5)"),
    ):
        result = pool.map(
            lambda row: {"y": row["x"] * 2}, mapper.load(source).select([4, 3, 2, 1, 0])
        ).select([4, 3, 2, 1, 0])
        assert pl.DataFrame(result).to_dicts() == [{**row, "y": row["x"] * 2} for row in rows]
        assert duckdb.sql("select sum(y), max(s) from result").fetchall() == [(20, rows[4]["s"])]


def test_a_long_stream_goes_to_the_cache_instead_of_memory():
    batch = pa.record_batch({"blob": [bytes(2**20)] * 4})
    data = [mapper.load(pa.RecordBatchReader.from_batches(batch.schema, [batch] * 20)) for _ in range(2)]
    assert (len(data[0]), data[0][79]["blob"]) == (80, bytes(2**20))
    assert data[0]._source.paths() == data[1]._source.paths() != []


@pytest.fixture(scope="module")
def hf():
    import datasets

    datasets.disable_progress_bars()
    return datasets


@pytest.fixture(scope="module")
def labelled(hf):
    features = hf.Features(
        {
            "x": hf.Value("int32"),
            "label": hf.ClassLabel(names=["no", "yes"]),
            "grid": hf.Array2D((2, 2), "float32"),
            "image": hf.Image(),
        }
    )
    columns = {
        "x": range(12),
        "label": [0, 1] * 6,
        "grid": [np.full((2, 2), x) for x in range(12)],
        "image": [Image.new("L", (x + 1, 1)) for x in range(12)],
    }
    return hf.Dataset.from_dict(columns, features)


CHANGES = {
    "none": lambda hf, data: data,
    "slice": lambda hf, data: data.select(range(3, 9)),
    "shuffle and filter": lambda hf, data: data.shuffle(seed=1).filter(lambda row: row["x"] % 3),
    "columns": lambda hf, data: (
        data.rename_column("label", "answer").remove_columns("image").select_columns(["grid", "x", "answer"])
    ),
    "cast": lambda hf, data: data.cast_column("x", hf.Value("float64")),
    "added": lambda hf, data: data.add_column("z", list(range(12))),
    "joined": lambda hf, data: hf.concatenate_datasets([data.select([5, 1]), data]),
}


def comparable(rows):
    return [{key: np.asarray(value).tolist() for key, value in row.items()} for row in rows]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_hugging_face_dataset_is_what_it_shows_and_keeps_its_features(
    hf, labelled, shardings, tmp_path, change, on_disk
):
    labelled.save_to_disk(tmp_path / "saved", num_shards=3)
    theirs = change(hf, hf.load_from_disk(tmp_path / "saved") if on_disk else labelled)
    result = shardings[0].map(lambda row: {"sum": row["grid"].sum().item()}, theirs, cache=False)
    expected = [{**row, "sum": 4 * row["x"]} for row in comparable(theirs)]
    back = result.to_hf()
    assert comparable(result) == comparable(back) == expected
    assert (back.features, bool(back.cache_files)) == (
        hf.Features({**theirs.features, "sum": hf.Value("float64")}),
        True,
    )
    if on_disk and change not in (CHANGES["added"], CHANGES["cast"]):
        assert mapper.load(theirs)._source.paths() != []
    assert comparable(mapper.load(tmp_path / "saved")) == comparable(labelled)


def test_hugging_face_splits_formats_and_transforms(hf, labelled, tmp_path):
    splits = hf.DatasetDict(train=labelled.select([1, 2]), extra=labelled.select([3]))
    splits.save_to_disk(tmp_path / "saved")
    for source in (splits, tmp_path / "saved"):
        assert {name: list(one["x"]) for name, one in mapper.load_splits(source).items()} == {
            "train": [1, 2],
            "extra": [3],
        }
        assert mapper.load(source, split="extra")["x"] == [3]
    assert type(mapper.load(labelled.with_format("numpy"))[0]["x"]) is np.int32
    with pytest.raises(mapper.InputError, match="transform"):
        mapper.load(labelled.with_transform(lambda batch: batch))
    with pytest.raises(mapper.SchemaError, match="class names"):
        mapper.concat([labelled, labelled.cast_column("label", hf.ClassLabel(names=["yes", "no"]))])


@pytest.fixture(scope="module")
def rich_view():
    def make(row):
        x = row["x"]
        return {
            "ragged": np.full((x + 1, 2), x, np.float32),
            "fixed": np.full((2, 2), x, np.int16),
            "audio": {"array": np.arange(x, dtype=np.float64), "rate": 8},
            "image": Image.new("RGB", (x + 1, 2)),
            "gaps": 2**60 + x if x % 2 else None,
            "pairs": {"k": x},
            "kind": "ab"[x % 2],
        }

    schema = {
        "fixed": pa.fixed_shape_tensor(pa.int16(), [2, 2]),
        "pairs": pa.map_(pa.string(), pa.int8()),
        "kind": pa.dictionary(pa.int8(), pa.string()),
    }
    with mapper.Pool(workers=0, shard_size=2, progress=False) as pool:
        return pool.map(make, numbers(5), schema=schema).select([4, 1, 2])


def described(rows):
    return repr([{**row, "image": row["image"].size} for row in rows])


def test_parquet_and_save_keep_tensors_images_and_order(rich_view, tmp_path):
    rich_view.to_parquet(tmp_path / "new/out.parquet")
    saved = rich_view.save(tmp_path / "saved")
    assert saved.path == tmp_path / "saved"
    for copy in (mapper.load(tmp_path / "new/out.parquet"), saved, mapper.load(tmp_path / "saved")):
        assert described(copy) == described(rich_view)
    for write in (
        lambda: mapper.load(tmp_path / "new/out.parquet").to_parquet(tmp_path / "new/out.parquet"),
        lambda: rich_view.shuffle(0).save(saved.path),
    ):
        with pytest.raises(mapper.OutputError):
            write()
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["out.parquet"]


def test_pandas_and_hugging_face_get_tensors_and_images(rich_view):
    frame = rich_view.to_pandas()
    assert (
        frame["ragged"][0].shape,
        frame["image"][1].size,
        frame["gaps"][1],
        frame["gaps"][0] is pd.NA,
    ) == ((5, 2), (2, 2), 2**60 + 1, True)
    row = rich_view.to_hf()[1]
    assert {**row, "image": row["image"].size} == {
        "x": 1, "ragged": [[1, 1]] * 2, "fixed": [[1, 1]] * 2, "audio": {"array": [0], "rate": 8}, "image": (2, 2),
        "gaps": 2**60 + 1, "pairs": [{"key": "k", "value": 1}], "kind": "b",
    }  # fmt: skip
    assert rich_view.with_format("numpy").to_hf()[0]["ragged"].dtype == np.float32
