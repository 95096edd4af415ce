"""A cached result stores only what its job made, and still stands alone."""

import os
import pickle
import random
import shutil

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from helpers import manifest_of, numbers, replace_unseen, shards_of, write_arrow

import mapper
from mapper.cli import main

ROWS, BLOB_BYTES = 200, 10_000
INPUT_BYTES = ROWS * BLOB_BYTES


@pytest.fixture
def table():
    generator = random.Random(0)
    return pa.table({"x": range(ROWS), "blob": [generator.randbytes(BLOB_BYTES) for _ in range(ROWS)]})


@pytest.fixture
def file(table, tmp_path):
    pq.write_table(table, tmp_path / "in.parquet")
    return tmp_path / "in.parquet"


@pytest.fixture
def grown(tmp_path):
    """By how many times the input's size the cache has grown since this was last called."""
    seen = set()

    def measure():
        sizes = {
            (found := path.stat()).st_ino: found.st_size for path in (tmp_path / "cache").rglob("*.arrow")
        }
        new = sum(size for inode, size in sizes.items() if inode not in seen)
        seen.update(sizes)
        return round(new / INPUT_BYTES, 1)

    return measure


def folder_of(result):
    """Without using `path`."""
    return result._path


def test_the_input_is_copied_once_and_steps_store_only_what_they_make(pool, file, table, grown):
    first = pool.map(lambda row: {"y": -row["x"]}, file)
    assert grown() == 1
    steps = [
        lambda: pool.map(lambda row: {**row, "z": 1}, file),
        lambda: pool.filter(lambda row: row["x"] % 2, first),
        lambda: pool.map(lambda row: {"x": 0}, first.shuffle(0).rename_columns({"blob": "data"})),
        lambda: pool.map(
            lambda rows: rows.append_column("z", rows["x"]), first, batched=True, format="arrow"
        ),
        lambda: pool.map(lambda row: None, mapper.concat([first, mapper.load(file).select(range(50))])),
        lambda: pool.map(lambda frame: frame.assign(z=1), file, batched=True, format="pandas"),
        lambda: pool.map(lambda row: {"z": 1}, file, schema=table.schema),
        lambda: pool.map(lambda row: {"z": 2}, shutil.copy(file, file.with_name("moved.parquet"))),
        lambda: pool.map(lambda row: {"z": 1}, mapper.load(file).cast_column("x", pa.int16())),
    ]
    for step in steps:
        result = step()
        assert (grown(), result[7].get("blob", result[7].get("data")) in table["blob"].to_pylist()) == (
            0,
            True,
        )
        assert result.history[-1].bytes_written < INPUT_BYTES / 20


def test_only_the_columns_that_stay_and_the_files_that_are_new_are_copied(inline, table, tmp_path, grown):
    (folder := tmp_path / "data").mkdir()
    pq.write_table(table, folder / "b.parquet")
    inline.map(lambda row: {"size": len(row["blob"])}, folder, remove_columns="blob")
    assert grown() == 0
    inline.map(lambda row: {"y": 1}, folder)
    assert grown() == 1
    pq.write_table(table[:20], folder / "a.parquet")
    assert inline.map(lambda row: {"y": 2}, folder).to_arrow().select(["x", "blob"]) == pa.concat_tables(
        [table[:20], table]
    )
    assert grown() == 0.1


def test_a_few_rows_of_many_are_written_anew(inline, file, table, grown):
    few = inline.filter(lambda row: row["x"] < 4, file)
    assert (grown(), few.to_arrow()) == (0, table[:4])
    copy = lambda row: {"copy": row["blob"] + b"!"}  # noqa: E731
    inline.map(copy, file)
    grown()
    for result in (inline.map(copy, few), inline.map(copy, mapper.load(file).select([9, 3]))):
        size = sum(path.stat().st_size for path in folder_of(result).rglob("*.arrow"))
        assert (result.history[-1].rows_run, size < INPUT_BYTES / 10) == (0, True)


def test_reused_rows_are_not_written_again(inline, table, grown):
    fn = lambda row: {"blob": row["blob"][::-1]}  # noqa: E731
    inline.map(fn, table)
    assert grown() == 1
    edited = pa.concat_tables([table[100:], pa.table({"x": [-1], "blob": [b"ab"]}), table[:90]])
    assert (inline.map(fn, edited)["blob"], grown()) == ([one[::-1] for one in edited["blob"].to_pylist()], 0)


@pytest.mark.parametrize("kind", ["arrow", "result"])
def test_a_result_outlives_its_input_and_its_parents(inline, table, tmp_path, kind):
    (tmp_path / "data").mkdir()
    source = write_arrow(tmp_path / "data/in.arrow", table)
    source = mapper.load(source).save(tmp_path / "data/saved") if kind == "result" else source
    first = inline.map(lambda row: {"y": row["x"] % 3}, source)
    second = inline.filter(lambda row: row["y"], first)
    last = inline.map(lambda row: {"z": 1}, second)
    expected = last.to_arrow().to_pylist()
    (tmp_path / "data/in.arrow").write_bytes(b"rewritten in place")
    for folder in (tmp_path / "data", folder_of(first), folder_of(second), tmp_path / "cache/copies"):
        shutil.rmtree(folder, ignore_errors=True)
    moved = shutil.move(folder_of(last), tmp_path / "moved")
    assert (list(mapper.load(moved)), main(["verify", str(moved)])) == (expected, 0)


@pytest.mark.parametrize("name", ["in.parquet", "in.csv"])
def test_a_copy_is_not_taken_for_an_input_that_was_replaced_unseen(inline, tmp_path, name):
    def store(text):
        path = tmp_path / name
        path.write_text(f"v\n{text}\n") if name == "in.csv" else pq.write_table(pa.table({"v": [text]}), path)

    store("old")
    inline.map(lambda row: {"y": 1}, tmp_path / name)
    with replace_unseen(tmp_path / name):
        store("new")
    assert inline.map(lambda row: {"y": 2}, tmp_path / name)["v"] == ["new"]


def test_a_damaged_copy_is_made_again(inline, file, table, tmp_path, calls):
    fn = lambda row: calls.add(0) or {"y": 1}  # noqa: E731
    inline.map(fn, file)
    [copy] = shards_of(tmp_path / "cache/copies")
    with open(copy, "r+b") as damaged:
        damaged.seek(INPUT_BYTES // 2)
        damaged.write(b"damage")
    calls.take()
    for step in (lambda row: {"y": 2}, fn):
        assert inline.map(step, file).to_arrow().select(["x", "blob"]) == table
    assert calls.take() == []


def test_path_names_a_plain_folder_that_is_written_on_first_use(inline, file, tmp_path, grown):
    result = inline.filter(lambda row: row["x"] % 2, inline.map(lambda row: {"y": 1}, file))
    expected, pickled = result.to_arrow().to_pylist(), pickle.dumps(result)
    assert (manifest_of(folder_of(result))["requires"], repr(result) != "", grown()) == (["layers"], True, 1)
    path = result.path
    assert (sorted(path.iterdir()), grown()) == ([*shards_of(path), path / "_manifest.json"], 0.5)
    assert (manifest_of(path)["requires"], result.path, grown()) == ([], path, 0)
    copied = shutil.copytree(path, tmp_path / "copied")
    assert pyarrow.dataset.dataset(copied, format="arrow").to_table().to_pylist() == expected
    assert list(pickle.loads(pickled)) == list(mapper.load(copied)) == expected
    assert main(["verify", str(copied)]) == main(["verify", str(path)]) == 0
    assert (inline.map(lambda row: {"z": 1}, result)[0], grown()) == ({**expected[0], "z": 1}, 0)


def test_using_path_does_not_change_a_function_that_captures_the_result(inline):
    def run():
        lookup = inline.map(lambda row: {"y": -row["x"]}, numbers(3))
        return lookup, inline.map(lambda row: lookup[row["x"]], numbers(2)).history[-1].started

    lookup, started = run()
    assert (lookup.path.exists(), run()[1]) == (True, started)


def test_a_cached_job_that_is_moved_or_given_as_output_ends_whole(make_pool, tmp_path):
    def fn(row):
        assert row["x"] < 4 or (tmp_path / "fixed").exists()
        return row["x"] % 2

    pool = make_pool(workers=1, shard_size=2)
    with pytest.raises(mapper.MapError) as caught:
        pool.filter(fn, numbers(6))
    moved = shutil.copytree(caught.value.path, tmp_path / "moved")
    (tmp_path / "fixed").touch()
    pool.resume(moved)
    pool.filter(lambda row: True, numbers(6), output=caught.value.path, if_changed="keep")
    for folder, rows in ((moved, [1, 3, 5]), (caught.value.path, [1, 3, 4, 5])):
        assert pyarrow.dataset.dataset(folder, format="arrow").to_table()["x"].to_pylist() == rows


def test_where_files_cannot_be_linked_they_are_copied(inline, file, table, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    result = inline.map(lambda row: {"z": 1}, inline.map(lambda row: {"y": 1}, file))
    assert result.to_arrow().select(["x", "blob"]) == table


@pytest.mark.parametrize("late", ["reads", "overwrites", "deletes"])
def test_a_large_column_that_is_first_used_late(make_pool, table, tmp_path, monkeypatch, late):
    def fn(row):
        if row["x"] % 97 != 96:
            return {"size": 0}
        if late == "deletes":
            del row["blob"]
        return {"blob": b"new", "size": 0} if late == "overwrites" else {"size": len(row.get("blob", b""))}

    file, pool = (
        write_arrow(tmp_path / "in.arrow", table, rows_a_batch=40),
        make_pool(workers=0, shard_size=ROWS),
    )
    monkeypatch.setattr("mapper.compute.chunks.CHUNK_BYTES", 40 * BLOB_BYTES)
    monkeypatch.setattr("mapper.values.batches.AMPLE_BYTES", 30 * BLOB_BYTES)
    result = pool.map(fn, file)
    assert result.to_arrow() == pool.map(fn, file, output=tmp_path / "out", reuse=False).to_arrow()
    assert pool.map(fn, mapper.load(file).select([96, 0])).to_arrow() == result.select([96, 0]).to_arrow()


@pytest.mark.slow
def test_fifty_steps_are_no_deeper_than_one(inline):
    result = mapper.load(numbers(60))
    for step in range(50):
        result = (
            inline.map(lambda row, n=step: {f"c{n}": row["x"] + n}, result)
            if step % 5
            else inline.filter(lambda row, n=step: row["x"] != n, result)
        )
    assert result[0] == {"x": 1, **{f"c{n}": 1 + n for n in range(50) if n % 5}}
    assert (len(result), len(result.history), len(manifest_of(folder_of(result))["layers"]["groups"])) == (
        50,
        50,
        41,
    )


def test_a_type_whose_inner_names_an_arrow_file_does_not_keep(inline, tmp_path):
    pq.write_table(
        pa.table({"m": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int64()))}),
        file := tmp_path / "m.parquet",
    )
    cached = inline.map(lambda row: {"y": 1}, file)
    for result in (
        cached,
        mapper.load(file).save(tmp_path / "saved"),
        inline.flat_map(lambda row: [dict(row)], cached),
    ):
        assert result["m"] == [[("a", 1)]]


def test_a_frame_keeps_only_what_is_exactly_as_it_was_given(inline):
    def fn(frame):
        frame["zero"], frame["gaps"], frame["kind"] = (
            -frame["zero"],
            -frame["gaps"],
            frame["kind"].str.upper(),
        )

    data = {
        "zero": [0.0, 0.0],
        "gaps": [0.0, None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "same": ["s", None],
    }
    result = inline.map(fn, pa.table(data), batched=True, format="pandas")
    assert repr(result[0]) == repr({"zero": -0.0, "gaps": -0.0, "kind": "A", "same": "s"})
    assert manifest_of(folder_of(result))["layers"]["segments"][0]["passed"] == ["same"]
