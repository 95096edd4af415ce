"""The public surface, and the promises about it that no test of one feature covers."""

import ast
import dataclasses
import inspect
import itertools
import json
import os
import pickle
import sys
import time
from concurrent.futures import Future

import pandas as pd
import psutil
import pyarrow as pa
import pytest
from helpers import listing, numbers, shards_of, write_arrow

import mapper
from mapper.cli import main

ERRORS = ["CorruptDataError", "InputError", "MapError", "OutputError", "SchemaError"]
OTHER_NAMES = [
    "Audio",
    "ClassLabel",
    "Image",
    "Json",
    "Config",
    "Dataset",
    "Failure",
    "MapperError",
    "Pool",
    "Retry",
    "concat",
    "load",
    "load_splits",
    "mix",
    "patch_datasets",
    "unpatch_datasets",
]
MEMBERS = {
    "Pool": "close config dedup filter flat_map map pack preview reduce resume submit",
    "Dataset": """
        cast_column column_names failures features filter flat_map for_rank history iter map num_rows path
        remove_columns rename_columns save schema select select_columns shard show shuffle sort to_arrow
        to_hf to_pandas to_parquet train_test_split with_format with_transform
    """,
}
MAP_DEFAULTS = {
    **dict.fromkeys(["format", "input_columns", "remove_columns", "fn_kwargs", "schema", "seed", "version"]),
    **dict.fromkeys(["output", "timeout", "desc", "setup", "depends_on", "threads", "rate_limit"]),
    **dict.fromkeys(["batched", "with_indices", "with_rank", "retry_failed"], False),
    "batch_size": "auto",
    "on_error": "raise",
    "max_errors": 1000,
    "retries": 0,
    "concurrency": 64,
    "if_changed": "error",
    "cache": True,
    "reuse": "auto",
}


def public_names(value):
    return sorted(name for name in dir(value) if not name.startswith("_"))


def test_the_public_names_are_these_and_no_others(inline):
    assert sorted(mapper.__all__) == public_names(mapper) == sorted([*ERRORS, *OTHER_NAMES])
    assert public_names(inline) == MEMBERS["Pool"].split()
    assert public_names(mapper.load(numbers(1))) == MEMBERS["Dataset"].split()
    assert [one.name for one in dataclasses.fields(mapper.Failure)] == ["row", "kind", "message", "traceback"]
    assert all(issubclass(getattr(mapper, name), mapper.MapperError) for name in ERRORS)


def test_every_public_name_has_a_docstring_of_its_own():
    # From the source, since a dataclass makes up a `__doc__` and a setting has none.
    for name in mapper.__all__:
        [definition] = ast.parse(inspect.getsource(getattr(mapper, name))).body
        assert ast.get_docstring(definition), name
        for member, following in itertools.pairwise([*definition.body, None]):
            if isinstance(member, ast.AnnAssign) and name == "Config":
                assert isinstance(following, ast.Expr), member.target.id
    for owner, members in MEMBERS.items():
        for member in members.split():
            assert getattr(getattr(mapper, owner), member).__doc__, f"{owner}.{member}"


def keyword_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in parameters if one.kind is one.KEYWORD_ONLY}


def test_the_defaults(monkeypatch, tmp_path):
    assert keyword_defaults(mapper.Pool.map) == MAP_DEFAULTS
    assert keyword_defaults(mapper.load) == dict.fromkeys(
        ["name", "split", "columns", "schema", "file_format", "encoding", "delimiter"]
    ) | {"partial": False}
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MAPPER_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = {
        **dict.fromkeys(["shard_size", "memory_limit", "start_method"], "auto"),
        "cache_dir": tmp_path / "arrow-mapper",
        "progress": True,
        "durable": True,
        "gpus_per_worker": 0,
    }
    assert mapper.Config().model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("options", "rows"), [({}, [4, 4, 2]), ({"batched": True, "batch_size": 3}, [6, 4])], ids=str
)
def test_shard_size_is_rounded_up_to_whole_batches(make_pool, options, rows):
    result = make_pool(workers=0, shard_size=4).map(lambda row: None, numbers(10), **options)
    assert [len(mapper.load(path)) for path in shards_of(result.path)] == rows


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_is_no_copy_of_the_caller(make_pool, monkeypatch, start_method):
    monkeypatch.setitem(sys.modules, "only_in_the_caller", os)
    pool = make_pool(workers=1, start_method=start_method)
    seen = pool.map(lambda row: {"inherits": "only_in_the_caller" in sys.modules}, numbers(1))
    assert seen["inherits"] == [False]


def test_a_repeated_job_starts_no_process(inline, pool):
    fn = lambda row: {"y": 1}  # noqa: E731
    first, before = inline.map(fn, numbers(2)), set(psutil.Process().children())
    assert pool.map(fn, numbers(2)).path == first.path
    assert set(psutil.Process().children()) <= before


def test_what_is_computed_is_part_of_the_identity_and_how_it_runs_is_not(inline, make_pool, calls):
    def fn(*arguments, **keywords):
        calls.add(0)

    computed = [
        {},
        {"batched": True},
        {"batched": True, "batch_size": 1},
        {"format": "numpy"},
        {"input_columns": "x"},
        {"remove_columns": "x"},
        {"with_indices": True},
        {"with_rank": True},
        {"fn_kwargs": {"k": 1}},
        {"schema": {"x": pa.int8()}},
        {"seed": 0},
        {"seed": 1},
        {"version": "1"},
    ]
    paths = [inline.map(fn, numbers(2), **options).path for options in computed]
    assert len(set(paths)) == len(computed)
    calls.take()
    other = make_pool(shard_size=1, memory_limit="1GB", start_method="spawn")
    how = {"on_error": "skip", "max_errors": 1, "retries": 1, "timeout": 9, "concurrency": 1, "desc": "other"}
    assert (other.map(fn, numbers(2), if_changed="restart", **how).path, calls.seen()) == (paths[0], [])


def test_a_file_counts_by_its_size_and_time_of_change(inline, tmp_path):
    path, results = tmp_path / "in.arrow", []
    for rows, changed_at in ((2, 1), (2, 1), (2, 5), (20, 5)):
        os.utime(write_arrow(path, pa.table(numbers(rows))), (changed_at, changed_at))
        results.append(inline.map(lambda row: None, path).path)
    assert (results[0], len(set(results))) == (results[1], 3)


def test_retries_wait_longer_each_time(inline):
    called_at = []
    with pytest.raises(mapper.MapError):
        inline.map(
            lambda row: (called_at.append(time.monotonic()), 1 // 0), numbers(1), retries=3, version="1"
        )
    first, second, third = (later - earlier for earlier, later in itertools.pairwise(called_at))
    assert (first >= 0.1, second >= 0.2, third >= 0.4) == (True, True, True)


@pytest.mark.parametrize("make", [pa.table, pd.DataFrame])
def test_a_table_or_frame_replaces_the_batch_under_the_python_format_too(inline, make):
    assert inline.map(lambda batch: make({"y": batch["x"][1:]}), numbers(3), batched=True)[:] == {"y": [1, 2]}


def test_splits_may_be_ours_or_hugging_faces_and_each_keeps_its_format(inline, tmp_path):
    import datasets

    splits = {"a": mapper.load(numbers(1)), "b": datasets.Dataset.from_dict(numbers(1)).with_format("numpy")}
    results = inline.map(lambda row: {"given": type(row["x"]).__name__}, splits, output=tmp_path / "out")
    assert [(one.path, one[0]["given"], type(one[0]["x"]).__name__) for one in results.values()] == [
        (tmp_path / "out/a", "int", "int"),
        (tmp_path / "out/b", "int64", "int64"),
    ]


@pytest.mark.parametrize(
    ("method", "give", "expected"),
    [("filter", lambda x: x % 2, [1, 3]), ("flat_map", lambda x: [{"x": x}] * (x % 3), [1, 2, 2])],
    ids=["filter", "flat_map"],
)
def test_other_jobs_resume_and_cache(inline, calls, tmp_path, method, give, expected):
    def fn(row):
        calls.add(row["x"])
        assert row["x"] != 2 or (tmp_path / "fixed").exists()
        return give(row["x"])

    run = getattr(inline, method)
    with pytest.raises(mapper.MapError) as caught:
        run(fn, numbers(4))
    (tmp_path / "fixed").touch()
    assert inline.resume(caught.value.path)["x"] == run(fn, numbers(4))["x"] == expected
    assert calls.seen() == [0, 1, 2, 2, 3]


def test_submit_is_the_same_job_as_map(inline):
    fn = lambda row: {"y": 1}  # noqa: E731
    future = inline.submit(fn, numbers(2))
    assert isinstance(future, Future)
    assert future.result().path == inline.map(fn, numbers(2)).path


def test_text_and_hugging_face_inputs_are_never_written_to(inline, tmp_path):
    import datasets

    datasets.Dataset.from_dict(numbers(2)).save_to_disk(tmp_path / "in/saved")
    (tmp_path / "in/a.csv").write_text("x\n0\n1\n")
    (tmp_path / "in/a.jsonl").write_text('{"x": 0}\n{"x": 1}\n')
    before = listing(tmp_path / "in")
    for path in (tmp_path / "in").iterdir():
        assert inline.map(lambda row: {"x": row["x"] + 1}, path)["x"] == [1, 2]
    assert listing(tmp_path / "in") == before


def test_splits_are_never_written_into_the_inputs_own_folder(inline, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name in ("train", "test"):
        (folder / f"{name}.csv").write_text("x\n0\n")
    before = listing(folder)
    with pytest.raises(mapper.OutputError, match="own input"):
        inline.map(lambda row: {"y": 1}, mapper.load_splits(folder), output=folder)
    assert listing(folder) == before


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_never_runs_stored_code(inline, tmp_path):
    marker = tmp_path / "ran"
    inline.reduce(lambda batch: Tripwire(marker), max, numbers(1), output=tmp_path / "partials")
    marker.rmdir()
    pickled_type = {
        "ARROW:extension:name": "arrow.py_extension_type",
        "ARROW:extension:metadata": pickle.dumps(Tripwire(marker)),
    }
    schema = pa.schema([pa.field("x", pa.int64(), metadata=pickled_type)])
    for path in (tmp_path / "partials", write_arrow(tmp_path / "t.arrow", pa.table(numbers(1), schema))):
        assert (len(list(mapper.load(path))), marker.exists()) == (1, False)


def test_views_and_columns_read_no_row_and_pickle_as_paths(make_pool):
    result = make_pool(workers=0, shard_size=2).map(lambda row: {"blob": os.urandom(10**5)}, numbers(4))
    for shard in shards_of(result.path):
        shard.unlink()
    data = mapper.load(result.path)
    views = [
        data.select([3, 0]),
        data.shuffle(0),
        data.shard(2, 1),
        *data.train_test_split().values(),
        data.select_columns("blob"),
        data.remove_columns("x"),
        data.rename_columns({"x": "y"}),
        data.with_format("numpy"),
        mapper.concat([data, data]),
    ]
    assert ([view.path for view in views], len(data["blob"])) == ([None] * len(views), 4)
    for view in (data, *views):
        pickled = pickle.dumps(view)
        assert len(pickled) < 10**4
        with pytest.raises(mapper.CorruptDataError, match="missing"):
            pickle.loads(pickled)[0]


def test_a_pickled_result_never_gives_the_rows_that_replaced_it(inline, tmp_path):
    pickled = pickle.dumps(inline.map(lambda row: {"y": 1}, numbers(1), output=tmp_path / "out"))
    inline.map(lambda row: {"y": 2}, numbers(1), output=tmp_path / "out", if_changed="restart")
    with pytest.raises(mapper.CorruptDataError, match="replaced"):
        pickle.loads(pickled)[0]


def test_a_failed_batch_is_known_by_its_first_row_and_status_says_why(inline, capsys):
    with pytest.raises(mapper.MapError) as caught:
        inline.map(
            lambda batch: {"y": [1 // (x - 5) for x in batch["x"]]}, numbers(9), batched=True, batch_size=3
        )
    assert [failure.row for failure in caught.value.failures] == [3]
    assert main(["status", str(caught.value.path), "--json"]) == 1
    assert "ZeroDivisionError" in json.loads(capsys.readouterr().out)["reason"]
