"""submit, splits, and jobs that share a pool."""

import time
from concurrent import futures

import pytest
from helpers import numbers, wait_until

import mapper


def test_submit_takes_the_function_as_it_is_at_the_call(pool):
    submitted = []
    for step in range(3):
        submitted.append(pool.submit(lambda row: {"y": row["x"] + step}, numbers(2)))  # noqa: B023
    assert set(futures.as_completed(submitted)) == set(submitted)
    assert [list(future.result()["y"]) for future in submitted] == [[0, 1], [1, 2], [2, 3]]
    assert not submitted[0].cancel()
    assert isinstance(pool.submit(lambda row: 1 // 0, numbers(1)).exception(), mapper.MapError)
    with pytest.raises(ValueError, match="batch_size"):
        pool.submit(dict, numbers(1), batch_size=0)


@pytest.mark.any_backend(slow_on_ray=True)
def test_cancel_stops_a_job_and_keeps_its_finished_rows(pool, calls):
    fn = lambda row: (calls.add(row["x"]), time.sleep(0.05))[1]  # noqa: E731
    future = pool.submit(fn, numbers(60))
    wait_until(lambda: len(calls.seen()) > 4)
    assert (future.running(), future.cancel(), future.cancelled()) == (True, True, True)
    assert futures.wait([future], timeout=20).done == {future}
    assert len(calls.seen()) < 60
    assert len(pool.map(fn, numbers(60))) == 60
    assert sorted(calls.seen()) == list(range(60))


@pytest.mark.parametrize("settings", [{"workers": 1, "shard_size": 10**6}, {"workers": 2}], ids=str)
@pytest.mark.any_backend(slow_on_ray=True)
def test_a_small_job_does_not_wait_behind_a_long_one(make_pool, calls, settings):
    pool = make_pool(**settings)
    long = pool.submit(lambda row: (calls.add(row["x"]), time.sleep(0.05))[1], numbers(10**5))
    wait_until(calls.seen)
    assert len(pool.map(lambda row: None, numbers(100))) == 100
    seen = len(calls.seen())
    assert seen < 200  # A shard that ran its course would have done 400.
    wait_until(lambda: len(calls.seen()) > seen)
    assert (long.cancel(), len(set(calls.seen())) >= len(calls.seen()) - 2) == (True, True)


@pytest.mark.any_backend(slow_on_ray=True)
def test_splits_go_in_and_come_out_and_share_the_workers(pool, calls, tmp_path):
    def fn(row):
        calls.add(row["x"])
        wait_until(lambda: {0, 100} <= set(calls.seen()))  # Each split's one row waits for the other's.
        return {"y": row["x"] + 1}

    splits = {"train": mapper.load({"x": [0]}), "test": mapper.load({"x": [100]})}
    result = pool.map(fn, splits, output=tmp_path / "out")
    assert [(name, list(one["y"]), one.path) for name, one in result.items()] == [
        ("train", [1], tmp_path / "out/train"),
        ("test", [101], tmp_path / "out/test"),
    ]
    assert mapper.load(tmp_path / "out", split="test")["y"] == [101]
    assert {name: len(one) for name, one in pool.filter(lambda row: row["x"], splits).items()} == {
        "train": 0,
        "test": 1,
    }
    assert pool.reduce(lambda batch: batch["x"], list.__add__, splits) == {"train": [0], "test": [100]}
    with pytest.raises(ValueError, match="cannot name a folder"):
        pool.map(fn, {"../up": splits["train"]}, output=tmp_path / "out")


def test_an_error_in_one_split_stops_the_others(pool):
    splits = {
        "slow": mapper.load({"x": [1] * 10**5}),
        "bad": mapper.load({"x": [0]}),
        "later": mapper.load({"x": [2] * 10**5}),
    }
    with pytest.raises(mapper.MapError, match="ZeroDivisionError"):
        pool.map(lambda row: time.sleep(0.05 / row["x"]), splits)
