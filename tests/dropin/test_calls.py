"""What the patch adds to a call of `datasets`, and what it leaves to that library."""

import asyncio
import functools
import os
import pickle
import random
import shutil
import signal
import threading

import datasets
import numpy as np
import pytest
from helpers import files_in, slow

import mapper

pytestmark = pytest.mark.usefixtures("patched")
TO_DATASETS = "mapper: datasets runs this"
SMALL = datasets.Features({"x": datasets.Value("int8")})


class BadRow(Exception):
    pass


def double(row, calls):
    calls.add(row["x"])
    return {"y": 2 * row["x"]}


def is_odd(row, calls):
    calls.add(row["x"])
    return row["x"] % 2


def parent_of_calls(data, **options):
    return set(data.map(lambda row: {"parent": os.getppid()}, **options)["parent"])


def test_only_calls_with_num_proc_are_taken_until_all_are_or_none(saved):
    ours = lambda **options: not parent_of_calls(saved, **options) & {os.getpid(), os.getppid()}  # noqa: E731
    assert (ours(num_proc=2), ours()) == (True, False)
    mapper.patch_datasets(all_calls=True)
    assert ours(load_from_cache_file=False)
    mapper.unpatch_datasets()
    assert not ours(load_from_cache_file=False)
    assert datasets.Dataset.map.__code__.co_filename == datasets.arrow_dataset.__file__


def test_a_failed_call_raises_the_functions_error_with_its_row_and_goes_on_later(saved, calls, tmp_path):
    def flaky(row):
        if row["x"] == 9 and not (tmp_path / "mended").is_dir():
            raise BadRow("nine")
        return double(row, calls)

    with pytest.raises(BadRow, match="nine") as caught:
        saved.map(flaky, num_proc=2)
    assert "at row 9" in caught.value.__notes__[0]
    assert "in flaky" in str(caught.value.__cause__)
    done = calls.take()
    (tmp_path / "mended").mkdir()
    assert saved.map(flaky, num_proc=2)["y"] == list(range(0, 24, 2))
    assert done
    assert sorted(done + calls.take()) == list(range(12))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda data: data.filter(lambda row: 1 / (row["x"] - 5), num_proc=2), ZeroDivisionError, "at row 5"),
        (
            lambda data: data.map(
                lambda row: {"x": 300 * (row["x"] == 5)}, features=SMALL, remove_columns="text", num_proc=2
            ),
            ValueError,
            "at row 5",
        ),
        (
            lambda data: data.map(lambda row: os.abort() if row["x"] == 5 else {}, num_proc=2),
            RuntimeError,
            "at row 5",
        ),
        (
            lambda data: data.map(lambda rows: {"y": [1]}, batched=True, batch_size=11, num_proc=2),
            ValueError,
            "the batch that starts at row 0",
        ),
    ],
    ids=["filter", "unstorable", "crash", "lengths"],
)
def test_any_failure_names_its_row(call, kind, words, saved):
    with pytest.raises(kind) as caught:
        call(saved)
    assert words in caught.value.__notes__[0]


def test_a_worker_that_crashes_once_is_tried_again(saved, tmp_path):
    def once(row):
        if row["x"] == 5 and not (tmp_path / "crashed").is_dir():
            (tmp_path / "crashed").mkdir()
            os.kill(os.getpid(), signal.SIGSEGV)
        return {"y": row["x"]}

    assert saved.map(once, num_proc=2)["y"] == list(range(12))


def test_a_repeated_script_makes_no_call_even_in_the_steps_that_datasets_runs(saved, calls):
    def script(num_proc):
        mapped = saved.map(double, fn_kwargs={"calls": calls}, num_proc=num_proc)
        kept = mapped.filter(is_odd, fn_kwargs={"calls": calls}, num_proc=num_proc)
        return kept.map(double, fn_kwargs={"calls": calls})

    first = script(2)
    assert (len(calls.take()), first["y"], first.split) == (12 + 12 + 6, [2, 6, 10, 14, 18, 22], "train")
    assert (script(1)._fingerprint, calls.take()) == (first._fingerprint, [])


@pytest.mark.parametrize("method", ["map", "filter"])
def test_later_steps_follow_a_file_that_the_function_reads(method, saved, tmp_path):
    def read(row):
        limit = int((tmp_path / "limit").read_text())
        return {"x": min(row["x"], limit)} if method == "map" else row["x"] <= limit

    for limit in (3, 10):
        (tmp_path / "limit").write_text(str(limit))
        assert max(getattr(saved, method)(read, num_proc=2).map(lambda row: {"y": row["x"]})["y"]) == limit


def test_a_call_without_the_cache_runs_every_row_and_retires_a_stored_result_that_differs(
    saved, calls, tmp_path
):
    def counted(row):
        return {**double(row, calls), "unseen": (tmp_path / "there").is_dir()}

    saved.map(counted, num_proc=2)
    saved.map(counted, num_proc=2, load_from_cache_file=False)
    saved.map(counted, num_proc=2)
    assert len(calls.take()) == 24
    (tmp_path / "there").mkdir()
    assert set(saved.map(counted, num_proc=2, load_from_cache_file=False)["unseen"]) == {True}
    assert set(saved.map(counted, num_proc=2)["unseen"]) == {True}


def test_what_datasets_would_run_again_is_run_again(saved, calls, capsys):
    in_memory = datasets.Dataset.from_dict(saved[:])
    for _ in range(2):
        assert saved.map(lambda row: calls.add(row["x"]), num_proc=2) is saved
    assert len(calls.take()) == 24
    first, second = (in_memory.map(lambda row: {"y": random.random()}, num_proc=2) for _ in range(2))
    assert (first["y"] != second["y"], first.cache_files, capsys.readouterr().err) == (True, [], "")


@pytest.mark.parametrize("method", ["map", "filter"])
def test_cache_file_name_gives_the_files_that_datasets_loads(method, saved, calls, tmp_path):
    function = functools.partial(double if method == "map" else is_odd, calls=calls)
    options = {"num_proc": 2, "cache_file_name": str(tmp_path / "new" / "rows.arrow")}
    ours = getattr(saved.shuffle(0), method)(function, **options)
    assert sorted(os.listdir(tmp_path / "new")) == [f"rows_0000{rank}_of_00002.arrow" for rank in (0, 1)]
    assert getattr(saved.shuffle(0), method)(function, **options)[:] == ours[:]
    assert len(calls.take()) == 12
    shutil.rmtree(tmp_path / "new")
    getattr(saved.shuffle(0), method)(function, **options)
    assert len(calls.take()) == 12
    mapper.unpatch_datasets()
    assert ours[:] == getattr(saved.shuffle(0), method)(function)[:]


def test_a_chain_of_calls_writes_each_column_once(patched, tmp_path):
    blobs = [os.urandom(100_000) for _ in range(20)]
    datasets.Dataset.from_dict({"blob": blobs}).save_to_disk(tmp_path / "blobs")
    before = files_in(patched)
    data = datasets.load_from_disk(tmp_path / "blobs").cast_column("blob", datasets.Value("binary"))
    data = data.map(lambda row: {"size": len(row["blob"])}, num_proc=2)
    data = data.rename_column("blob", "old").map(lambda row: {"new": row["old"][::-1]}, num_proc=2)
    data = data.map(lambda rows: {"same": [len(one) for one in rows["new"]]}, batched=True, num_proc=2)
    data = data.filter(lambda row: row["old"] != blobs[0], num_proc=2)
    assert 4e6 < sum(size for inode, size in files_in(patched).items() if inode not in before) < 4.2e6
    pickled = pickle.dumps(data)
    assert len(pickled) < 20_000
    pickle.loads(pickled).save_to_disk(tmp_path / "again")
    assert datasets.load_from_disk(tmp_path / "again")["new"] == [one[::-1] for one in blobs[1:]]


def test_splits_and_async_functions_run_on_the_pool(saved, capsys):
    async def slowly(row, split):
        await asyncio.sleep(0.01 * (row["x"] % 3))
        return {"y": f"{split} {row['x']}"}

    async def is_small(row):
        return row["x"] < 3

    splits = datasets.DatasetDict(a=saved, b=saved.select([1, 2]))
    result = splits.map(slowly, with_split=True, num_proc=2).filter(is_small, num_proc=2)
    assert (result["a"]["y"][1:], result["b"]["y"]) == (["a 1", "a 2"], ["b 1", "b 2"])
    assert capsys.readouterr().err == ""


def test_the_maps_that_datasets_makes_for_itself_stay_with_it(saved, patched):
    mapper.patch_datasets(all_calls=True)
    before = files_in(patched)
    labelled = (
        saved.shuffle(0)
        .flatten_indices()
        .class_encode_column("text")
        .cast_column("x", datasets.Value("int8"))
    )
    assert (labelled["text"], files_in(patched)) == (labelled["x"], before)


def dedupe():
    seen = set()
    return lambda row: {"y": row["x"] % 2 in seen or bool(seen.add(row["x"] % 2))}


def with_lock():
    lock = threading.RLock()
    return lambda row: {"y": bool(lock)}


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (dedupe, {}, "changes 'seen'"),
        slow(dedupe, {"num_proc": 2}, "changes 'seen'"),
        (lambda: lambda row: {"y": np.random.rand()}, {"num_proc": 2}, "draws random numbers"),
        (lambda: lambda row: {"y": random.random()}, {}, "draws random numbers"),
        (lambda: lambda row, rank: {"y": rank}, {"num_proc": 2, "with_rank": True}, "rank"),
        (
            lambda: lambda rows: {"y": [len(rows["x"])] * 12},
            {"batched": True, "batch_size": None},
            "one batch",
        ),
        (lambda: lambda row: {"y": 1, **({"z": 2} if row["x"] else {})}, {}, "column"),
        (with_lock, {}, "cannot be sent"),
    ],
)
def test_a_call_that_would_differ_goes_to_datasets_with_one_line(make, options, reason, saved, capsys):
    def rows():
        random.seed(0)
        np.random.seed(0)
        return datasets.Dataset.from_dict(saved[:]).map(make(), **options)[:]

    mapper.patch_datasets(all_calls=True)
    ours = rows()
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(TO_DATASETS)
    assert reason in line
    mapper.unpatch_datasets()
    assert ours == rows()


def test_a_column_that_is_none_in_one_processs_whole_part_still_works(saved, capsys):
    late = lambda row: {"y": None if row["x"] < 6 else np.ones(1, np.float32)}  # noqa: E731
    result = saved.map(late, num_proc=2, writer_batch_size=2)
    assert (result.features["y"], result["y"][5:7]) == (datasets.List(datasets.Value("float32")), [None, [1]])
    assert capsys.readouterr().err == ""


def test_an_untested_release_keeps_its_calls_with_a_warning(saved, monkeypatch):
    mapper.unpatch_datasets()
    original = datasets.Dataset.map
    monkeypatch.setattr(datasets, "__version__", "5.3.0.dev0")
    with pytest.warns(UserWarning, match=r"5\.3\.0.* 4\.0 to 5\.2"):
        mapper.patch_datasets()
    assert datasets.Dataset.map is original
