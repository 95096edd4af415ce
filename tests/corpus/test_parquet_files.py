"""`to_parquet` in files of a size."""

import os
import signal

import datasets
import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import listing, numbers, slow, wait_until
from PIL import Image

import mapper
from mapper.corpus import parquet


@pytest.fixture(autouse=True)
def _in_the_caller(monkeypatch):
    monkeypatch.setenv("MAPPER_WORKERS", "0")


def noise(sizes):
    random = np.random.default_rng(0)
    return pa.table({"x": range(len(sizes)), "data": [random.bytes(size) for size in sizes]})


def sizes_in(folder):
    return [path.stat().st_size for path in sorted(folder.iterdir())]


def test_workers_write_the_hubs_layout_and_every_reader_gets_the_rows(tmp_path, monkeypatch):
    data = mapper.load(noise([500] * 1000)).shuffle(0)
    data.to_parquet(tmp_path / "inline", max_file_size=100_000)
    monkeypatch.setenv("MAPPER_WORKERS", "2")
    data.to_parquet(folder := tmp_path / "out", max_file_size="100kB")
    assert sorted(os.listdir(folder)) == [f"train-{number:05}-of-00006.parquet" for number in range(6)]
    assert all(80_000 < size <= 100_000 for size in sizes_in(folder))
    assert all(
        path.read_bytes() == (tmp_path / "inline" / path.name).read_bytes() for path in folder.iterdir()
    )
    theirs = datasets.Dataset.from_parquet(str(folder / "*.parquet"), cache_dir=str(tmp_path / "hf"))
    assert theirs.to_list() == pl.read_parquet(folder).to_dicts() == list(data)
    assert duckdb.read_parquet(f"{folder}/*.parquet").fetchall() == [tuple(row.values()) for row in data]
    assert mapper.load(folder, split="train").to_arrow().equals(data.to_arrow(), check_metadata=True)


def test_no_file_passes_the_limit_unless_one_row_does(tmp_path):
    table = noise([1] * 3000 + [3000] * 60 + [90_000] + [1] * 1000)
    with pytest.warns(UserWarning, match="too small for 1 row"):
        mapper.load(table).to_parquet(tmp_path, max_file_size="50kB")
    large = [
        pq.read_table(path)["x"].to_pylist() for path in tmp_path.iterdir() if path.stat().st_size > 50_000
    ]
    assert (large, len(sizes_in(tmp_path)) < 20) == ([[3060]], True)
    assert mapper.load(tmp_path).to_arrow().equals(table)


def test_the_same_export_is_not_written_again_and_another_replaces_it(tmp_path):
    data = mapper.load(noise([500] * 100))
    (tmp_path / "README.md").write_text("Notes")
    data.to_parquet(tmp_path, "20kB")
    before = listing(tmp_path)
    data.to_parquet(tmp_path, "20kB")
    assert (listing(tmp_path), len(before)) == (before, 5)
    max(tmp_path.glob("*.parquet")).unlink()
    data.to_parquet(tmp_path, "20kB")
    assert list(mapper.load(tmp_path)) == list(data)
    for fewer in (data.select(range(10)), data.select([])):
        fewer.to_parquet(tmp_path, "20kB")
        assert sorted(os.listdir(tmp_path)) == ["README.md", "train-00000-of-00001.parquet"]
        assert pq.read_table(tmp_path / "train-00000-of-00001.parquet").equals(fewer.to_arrow())


def test_nobody_elses_file_and_no_input_is_replaced(tmp_path):
    (data := mapper.load(numbers(3))).to_parquet(theirs := tmp_path / "theirs/train-00000-of-00001.parquet")
    data.to_parquet(tmp_path / "ours", "1MB")
    before = {path: stamp for path, stamp in listing(tmp_path).items() if path.is_file()}
    for dataset, path, words in [
        (data, theirs.parent, "which to_parquet did not write"),
        (data, theirs, "is a file"),
        (mapper.load(tmp_path / "ours").select([0]), tmp_path / "ours", "own input"),
    ]:
        with pytest.raises(mapper.OutputError, match=words):
            dataset.to_parquet(path, "1MB")
    assert {path: stamp for path, stamp in listing(tmp_path).items() if path.parent != tmp_path} == before


def test_all_files_have_the_plainer_form_that_one_row_needs(tmp_path):
    vectors = pa.array([[row, row] for row in range(20_000)] + [None], pa.list_(pa.int32(), 2))
    mapper.load(table := pa.table({"v": vectors})).to_parquet(tmp_path, "100kB")
    assert [pq.read_schema(path).types for path in tmp_path.iterdir()] == [[pa.list_(pa.int32())]] * 2
    assert mapper.load(tmp_path).to_arrow().equals(table)


def test_images_are_embedded_as_they_are_now(tmp_path):
    data = mapper.load({"image": [str(path := tmp_path / "a.png")]}).cast_column("image", mapper.Image())
    for shade in (1, 2):
        Image.new("L", (1, 1), shade).save(path)
        data.to_parquet(tmp_path / "out", "1MB")
        path.unlink()
        assert [row["image"].getpixel((0, 0)) for row in mapper.load(tmp_path / "out")] == [shade]


@pytest.mark.parametrize("compression", ["zstd", "gzip", "brotli", "lz4", None])
def test_every_compression_is_read_back(tmp_path, compression):
    mapper.load(numbers(3)).to_parquet(path := tmp_path / "a.parquet", compression=compression)
    codec = pq.read_metadata(path).row_group(0).column(0).compression
    assert codec.lower().startswith(compression or "uncompressed")
    assert (duckdb.read_parquet(str(path)).fetchall(), pl.read_parquet(path).rows()) == (
        [(0,), (1,), (2,)],
    ) * 2


def failing_at(call, monkeypatch, owner, name):
    """Returns the calls that were made."""
    real, made = getattr(owner, name), []

    def failing(*arguments):
        if made.append(arguments) or len(made) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, failing)
    return made


@pytest.mark.parametrize("loses_a_file", [False, True])
def test_a_stopped_export_keeps_the_old_one_and_writes_only_what_is_left(tmp_path, monkeypatch, loses_a_file):
    monkeypatch.setenv("MAPPER_SHARD_SIZE", "1")
    mapper.load(numbers(1)).to_parquet(tmp_path, "1MB")
    data, written = mapper.load(noise([500] * 100)), failing_at(3, monkeypatch, parquet, "write_file")
    with pytest.raises(KeyboardInterrupt):
        data.to_parquet(tmp_path, "20kB")
    assert list(mapper.load(tmp_path)) == [{"x": 0}]
    if loses_a_file:
        written[0][1].unlink()
        with pytest.raises(mapper.OutputError, match="was deleted or damaged"):
            data.to_parquet(tmp_path, "20kB")
    data.to_parquet(tmp_path, "20kB")
    assert (len(written), list(mapper.load(tmp_path))) == (5 + 4 * loses_a_file, list(data))


def test_an_export_that_stops_among_its_renames_finishes_them(tmp_path, monkeypatch):
    mapper.load(noise([501] * 100)).to_parquet(tmp_path, "20kB")
    data, rename = mapper.load(noise([500] * 100)), os.replace

    def until_the_third(source, target):
        if target.endswith("00002-of-00004.parquet"):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "replace", until_the_third)
        data.to_parquet(tmp_path, "20kB")
    assert pl.read_parquet(tmp_path / "*.parquet").to_dicts() == list(data)[:50]
    written = failing_at(0, monkeypatch, parquet, "write_file")
    data.to_parquet(tmp_path, "20kB")
    assert (written, len(os.listdir(tmp_path)), list(mapper.load(tmp_path))) == ([], 4, list(data))


@pytest.mark.parametrize("stop", [slow(signal.SIGKILL), slow(signal.SIGINT)])
def test_a_killed_export_goes_on(scripts, tmp_path, stop):
    pq.write_table(table := noise([1000] * 60_000), tmp_path / "in.parquet", row_group_size=1000)
    script = scripts.write(
        "a.py", "import mapper; mapper.load('in.parquet').to_parquet('out', '1MB', 'gzip')"
    )
    running = scripts.start(script, env={"MAPPER_WORKERS": "2", "MAPPER_SHARD_SIZE": "1"})
    wait_until(
        lambda: any(path.read_text().count("\n") > 3 for path in tmp_path.glob("out/.*/*/*/*/journal"))
    )
    running.send_signal(stop)
    assert running.wait() != 0
    assert "to_parquet: going on from" in scripts.python(script, env={"MAPPER_WORKERS": "1"}).stderr
    assert pq.read_table(tmp_path / "out").equals(table)
    assert all(name.startswith("train-") for name in os.listdir(tmp_path / "out"))


@pytest.mark.cluster
def test_files_go_to_a_bucket(s3, bucket):
    for rows in (100, 50):
        (data := mapper.load(noise([500] * rows))).to_parquet(f"s3://{bucket}/out", "20kB")
    assert list(mapper.load(f"s3://{bucket}/out")) == list(data)
    keys = set(s3.objects(bucket)) - {"out/"}  # Arrow marks a folder in which it has deleted.
    assert sorted(keys) == [f"out/train-0000{number}-of-00002.parquet" for number in range(2)]


def test_an_output_named_as_parquet_is_still_a_result_and_says_so(inline, tmp_path):
    with pytest.warns(UserWarning, match=r"x.parquet will be a folder of Arrow files.*to_parquet"):
        result = inline.map(lambda row: None, numbers(2), output=tmp_path / "x.parquet")
    assert (result.path.is_dir(), list(mapper.load(result.path)["x"])) == (True, [0, 1])
