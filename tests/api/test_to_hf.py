"""Where the rows of `to_hf()` lie."""

import os
import pickle
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
from helpers import files_in, listing, numbers
from PIL import Image

import mapper
from mapper.cli import main

ROWS, ROW_BYTES = 40, 20_000


def large(row):
    pixels = np.random.default_rng(row["x"]).integers(0, 255, (100, ROW_BYTES // 100), np.uint8)
    image = Image.fromarray(pixels)
    return {
        "blob": pixels.tobytes(),
        "ids": pixels.ravel(),
        "image": image,
        "nested": {"v": pixels[0].tolist()},
    }


def written_by(call, folder):
    before, allocated = files_in(folder), pa.total_allocated_bytes()
    result = call()
    assert pa.total_allocated_bytes() - allocated < ROW_BYTES
    return result, sum(size for inode, size in files_in(folder).items() if inode not in before)


def assert_same(theirs, ours):
    assert theirs.column_names == ours.column_names
    for one, own in zip(theirs, ours, strict=True):
        assert all(np.array_equal(one[name], own[name]) for name in own)


@pytest.mark.parametrize("output", [None, "out"])
def test_a_result_and_its_views_are_mapped_and_not_copied(output, make_pool, tmp_path):
    pool = make_pool(workers=0, shard_size=7, durable=False)
    result = pool.map(large, numbers(ROWS), output=output and tmp_path / output)
    kept = pool.filter(lambda row: row["x"] % 3, result)
    after_filter = pool.map(lambda row: {"y": row["x"]}, kept)
    views = [
        result,
        kept,
        after_filter,
        result.shuffle(0).select_columns(["ids", "x"]),
        result.select(range(3, 30)),
    ]
    for view in [*views, mapper.concat([result, result.select([5, 1])]).rename_columns({"blob": "b"})]:
        theirs, size = written_by(view.to_hf, tmp_path)
        assert size < 1000
        pickled = pickle.dumps(theirs.select(range(len(view))))
        assert len(pickled) < 2 * ROW_BYTES
        assert_same(pickle.loads(pickled), view)


def test_only_what_datasets_cannot_read_is_copied_and_into_the_pools_cache(inline, tmp_path):
    result = inline.map(
        lambda row: {**large(row), "grid": np.ones((2, 50))}, numbers(ROWS), output=tmp_path / "out"
    )
    theirs, size = written_by(result.with_format("numpy").remove_columns("nested").to_hf, tmp_path / "cache")
    assert theirs.cache_files[0]["filename"].startswith(str(tmp_path / "cache"))
    linked = sum(path.stat().st_size for path in (tmp_path / "out").glob("*.arrow"))
    assert 800 * ROWS < size - linked < 2 * 800 * ROWS
    assert_same(theirs, result.remove_columns("nested"))


def test_it_outlives_its_result_and_keeps_later_steps_out_of_it(inline, tmp_path):
    result = inline.map(lambda row: {"y": row["x"] + 1}, numbers(5), output=tmp_path / "out")
    before, theirs = listing(tmp_path / "out"), result.to_hf()
    assert theirs.map(lambda row: {"z": -row["y"]})["z"] == [-1, -2, -3, -4, -5]
    assert listing(tmp_path / "out") == before
    with pytest.raises(ValueError, match="map"):
        datasets.Dataset.from_file(theirs.cache_files[0]["filename"])
    shutil.rmtree(tmp_path / "out")
    again = pickle.loads(pickle.dumps(theirs))
    assert list(inline.map(lambda row: {"z": row["y"]}, again.select([4, 0]))["z"]) == [5, 1]
    assert main(["cache", "clean", "--cache-dir", str(tmp_path / "cache")]) == 0
    assert (os.listdir(tmp_path / "cache" / "converted"), theirs["y"]) == ([], [1, 2, 3, 4, 5])


def test_columns_in_too_many_runs_are_copied_beside_the_others(inline, monkeypatch):
    monkeypatch.setattr("mapper.api.mapped_export.MAX_RUNS", 3)
    kept = inline.filter(lambda row: row["x"] % 3, inline.map(lambda row: {"y": -row["x"]}, numbers(30)))
    result = inline.map(lambda row: {"z": str(row["y"])}, kept)
    for view in (result, result.shuffle(1), result.select([])):
        assert_same(view.to_hf(), view)


def test_more_shards_than_can_be_mapped_are_copied_into_one_file(make_pool, tmp_path, monkeypatch):
    pool = make_pool(workers=0, shard_size=1, durable=False)
    result = pool.map(lambda row: {"y": -row["x"]}, numbers(101), output=tmp_path / "out")
    monkeypatch.setattr("mapper.api.exports.spare_mappings", lambda: 100)
    [file] = result.to_hf().cache_files
    assert_same(datasets.Dataset.from_file(file["filename"]), result)
