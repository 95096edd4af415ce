"""Jobs as methods, `history`, and datasets side by side."""

import datetime
import os
import pickle
import stat
import time

import psutil
import pyarrow as pa
import pytest
from helpers import numbers

import mapper

API_TOKEN = "sk-not-for-history"
THRESHOLD = 1.5


def keep(row):
    return True


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("MAPPER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MAPPER_PROGRESS", "0")


def test_methods_chain_on_one_pool_that_follows_the_settings(tmp_path):
    parent = lambda row, rank: {"parent": os.getppid(), "rank": rank}  # noqa: E731
    first = mapper.load(numbers(6)).filter(lambda row: row["x"] % 2, num_proc=1)
    second = first.flat_map(lambda row: [row, row], num_proc=1).map(parent, with_rank=True, num_proc=1)
    third = first.map(parent, with_rank=True, num_proc=1, cache=False)
    assert (second["x"], set(second["rank"]), second[0]["parent"]) == (
        [1, 1, 3, 3, 5, 5],
        {0},
        third[0]["parent"],
    )
    assert third.path.is_relative_to(tmp_path / "cache")
    assert first.map(lambda row: {"pid": os.getpid()}, num_proc=0)[0]["pid"] == os.getpid()
    with pytest.raises(ValueError, match="num_proc"):
        first.map(parent, num_proc=-1)


@pytest.mark.slow
def test_the_shared_pools_end_with_their_settings_and_with_the_process(scripts):
    source = """
    import os, psutil, mapper
    data = mapper.load({"x": [1]})
    for count in (1, 2, 3, 4):
        data.map(lambda row, count=count: {"y": count}, num_proc=count)
    print(*(child.pid for child in psutil.Process().children()))
    """
    left = scripts.run(source).stdout.split()
    assert (len(left), any(psutil.pid_exists(int(pid)) for pid in left)) == (2, False)


def test_splits_are_a_dict_with_the_same_methods(inline, tmp_path):
    splits = mapper.load(numbers(4)).train_test_split(1, shuffle=False)
    result = splits.map(lambda row: {"y": 1}, num_proc=0).filter(
        lambda row: row["x"], num_proc=0, output=tmp_path / "out"
    )
    assert {name: list(one["x"]) for name, one in result.items()} == {"train": [1, 2], "test": [3]}
    for more in (
        mapper.load_splits(tmp_path / "out"),
        inline.map(lambda row: None, dict(result)),
        pickle.loads(pickle.dumps(result)),
    ):
        assert isinstance(more, dict)
        assert len(more.flat_map(lambda row: [row] * 2, num_proc=0)["train"]) == 4


def test_history_lists_the_steps_through_views_and_processes(inline, tmp_path):
    def wait(row):
        time.sleep(0.01)
        return {"y": 1}

    before = datetime.datetime.now(datetime.timezone.utc)
    data = mapper.load(numbers(5))
    left, right = inline.map(wait, data), inline.filter(keep, data)
    inline.map(wait, mapper.concat([right, left.shuffle(0)]).select_columns("x"), output=tmp_path / "out")
    history = mapper.load(tmp_path / "out").save(tmp_path / "saved").history
    assert [(one.function, one.rows_run, one.rows_reused) for one in history] == [
        ("wait", 5, 0),
        ("keep", 5, 0),
        ("wait", 5, 5),
    ]
    assert before <= history[0].started <= history[1].started <= history[2].started
    assert history[0].seconds >= 0.05
    assert history[2].bytes_written == sum(path.stat().st_size for path in (tmp_path / "out").glob("*.arrow"))
    assert data.history == []


def test_only_the_cache_keeps_the_source_and_small_values(inline, tmp_path):
    large, word = list(range(1000)), "a-private-word"

    def score(row, power=2):
        return {"y": row["x"] ** power > THRESHOLD + len(large) + len(word) + len(API_TOKEN)}

    cached = inline.filter(keep, inline.map(score, numbers(2)))
    step = cached.history[0]
    assert (step.source.splitlines()[0], step.values) == (
        "def score(row, power=2):",
        {"power": "2", "THRESHOLD": "1.5", "word": "'a-private-word'"},
    )
    exported = inline.map(score, cached, output=tmp_path / "out")
    assert [(one.source, one.values) for one in exported.history] == [(None, {})] * 3
    assert cached.path.exists()
    telling = [
        path for path in tmp_path.rglob("*") if path.is_file() and b"a-private-word" in path.read_bytes()
    ]
    assert {(path.parents[1].name, stat.S_IMODE(path.stat().st_mode)) for path in telling} == {
        ("annexes", 0o600)
    }


def test_columns_side_by_side(inline, tmp_path):
    left = mapper.load(
        {"x": range(5000), "label": [0, 1] * 2500}, schema={"label": mapper.ClassLabel(["a", "b"])}
    )
    pieces = [
        mapper.load({"text": [str(x) for x in range(start, start + 50)]}) for start in range(0, 5000, 50)
    ]
    both = mapper.concat([left, mapper.concat(pieces)], axis=1)
    assert both.features == {**left.features, "text": pa.string()}
    assert both[4999] == {"x": 4999, "label": 1, "text": "4999"}
    for view in (both, both.shuffle(0), pickle.loads(pickle.dumps(both)), inline.map(lambda row: None, both)):
        assert list(map(str, view["x"])) == view["text"] == view.to_arrow()["text"].to_pylist()


def test_a_job_over_columns_side_by_side_resumes(pool, tmp_path):
    def fn(row):
        assert (tmp_path / "fixed").exists()
        return {"sum": row["x"] + row["y"]}

    with pytest.raises(mapper.MapError) as caught:
        pool.map(fn, mapper.concat([numbers(2), {"y": [5, 6], "z": [0, 0]}], axis=1).remove_columns("z"))
    (tmp_path / "fixed").touch()
    assert pool.resume(caught.value.path)[:] == {"x": [0, 1], "y": [5, 6], "sum": [5, 7]}


def test_what_cannot_be_set_side_by_side():
    with pytest.raises(ValueError, match="from 1 to 2"):
        mapper.concat([numbers(1), {"y": [1, 2]}], axis=1)
    with pytest.raises(mapper.SchemaError, match="'x'"):
        mapper.concat([numbers(1), numbers(1)], axis=1)
    with pytest.raises(ValueError, match="axis"):
        mapper.concat([numbers(1)], axis=2)
