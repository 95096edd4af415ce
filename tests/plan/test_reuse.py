"""A row does not run again if its function has already been given the same values."""

import decimal
import itertools
import os
import random
import shutil
import time
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, shards_of, slow

import mapper
from mapper.cli import main
from mapper.plan.matching import Matcher

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


@pytest.fixture
def again(inline, make_pool, calls, tmp_path):
    """Runs a job, checks it against one from nothing, and gives what its function logged."""
    fresh = make_pool(workers=0, durable=False, cache_dir=tmp_path / "other")
    folders = (tmp_path / f"fresh{number}" for number in itertools.count())

    def run(fn, data, method="map", pool=inline, **options):
        result = getattr(pool, method)(fn, data, **options)
        called = sorted(calls.take())
        expected = getattr(fresh, method)(fn, data, **{**options, "cache": False, "output": next(folders)})
        calls.take()
        assert result.schema.equals(expected.schema, check_metadata=True)
        assert repr(result.to_arrow().to_pylist()) == repr(expected.to_arrow().to_pylist())
        return called

    return run


@pytest.fixture
def double(calls):
    return lambda row: calls.add(row["x"]) or {"y": 2 * row["x"]}


@pytest.fixture
def ask(calls):
    """Gives another answer every time."""
    return lambda row: calls.add(row["x"]) or {"answer": uuid.uuid4().hex}


def write_file(folder, number):
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table({"x": range(10 * number, 10 * number + 10)}), folder / f"{number}.parquet")


@pytest.mark.any_backend(slow_on_ray=["out"])
@pytest.mark.parametrize("output", [None, "out"])
def test_a_new_file_costs_only_its_rows_in_every_step(pool, double, calls, tmp_path, output):
    def run():
        where = {"output": tmp_path / output, "if_changed": "restart"} if output else {}
        first = pool.map(double, tmp_path / "data")
        return pool.map(lambda row: calls.add(-1) or {"z": row["y"] + 1}, first, **where)

    for number in range(1, 11):
        write_file(tmp_path / "data", number)
    run()
    calls.take()
    write_file(tmp_path / "data", 0)
    result = run()
    assert result[:] == {"x": [*range(110)], "y": [*range(0, 220, 2)], "z": [*range(1, 220, 2)]}
    assert sorted(calls.take()) == [-1] * 10 + list(range(10))
    assert [(step.rows_run, step.rows_reused) for step in result.history] == [(10, 100)] * 2


def test_after_a_trial_a_shuffle_a_filter_or_an_edit_of_another_column(again, inline, double):
    data = mapper.load({"x": range(20), "other": ["a"] * 20})
    assert again(double, data.select([3, 1])) == [1, 3]
    assert again(double, data.shuffle(0)) == [0, 2, *range(4, 20)]
    assert again(double, inline.filter(lambda row: row["x"] % 3, data)) == []
    assert again(double, {"more": [0.5, 1.5], "x": [4, 77]}, remove_columns="more") == [77]
    assert again(double, {"x": [4.0]}) == [4.0]


def test_filters_flat_maps_and_async_functions(again, calls):
    async def waits(row):
        calls.add(row["x"])
        return {"y": -row["x"]}

    for method, fn in [
        ("filter", lambda row: calls.add(row["x"]) or row["x"] % 2),
        ("flat_map", lambda row: calls.add(row["x"]) or [{"y": row["x"]}] * (row["x"] % 3)),
        ("map", waits),
    ]:
        again(fn, numbers(8), method)
        assert again(fn, {"x": [9, 5, 0, 2, 8, 7]}, method) == [8, 9]


@pytest.mark.slow
def test_a_row_that_yields_more_than_is_held(again, calls):
    def frames(row):
        calls.add(row["x"])
        yield from ({"frame": bytes([n]) * 2**20, "n": n / 2 if row["x"] else n} for n in range(9))

    again(frames, numbers(2), "flat_map")
    assert again(frames, numbers(1), "flat_map") == []


@pytest.mark.parametrize(
    ("look", "names_count"),
    [
        (lambda row: "extra" in row, False),
        (lambda row: row.get("extra"), False),
        (lambda row: row.setdefault("extra", 5), False),
        (lambda row: len(row), True),
        (lambda row: list(row), True),
        (lambda row: str(row.keys()), True),
        (lambda row: next(reversed(row)), True),
    ],
)
def test_a_function_that_probes_or_lists_depends_on_the_names(again, calls, look, names_count):
    fn = lambda row: calls.add(row["x"]) or {"y": look(row)}  # noqa: E731
    again(fn, numbers(2))
    assert again(fn, {"x": [1], "unrelated": [0]}) == [1] * names_count
    assert again(fn, {"x": [1], "extra": [7]}) == [1]


def test_a_column_that_only_some_rows_overwrite_comes_from_the_new_input(again, calls):
    fn = lambda row: calls.add(row["x"]) or ({"note": "odd"} if row["x"] % 2 else {})  # noqa: E731
    again(fn, {"x": [0, 1, 2], "note": ["a", "b", "c"]})
    assert again(fn, {"x": [2, 1, 0], "note": ["d", "e", "f"]}) == []
    assert again(fn, {"x": [0], "note": ["g"]}) == []


@pytest.mark.parametrize(
    ("usual", "rare"),
    [
        (1, 0.5),
        (None, "text"),
        ([], [1]),
        ({"a": 1}, {"b": 2, "a": 1}),
        (1, 2**63),
        (decimal.Decimal("1.5"), decimal.Decimal("100.125")),
        (np.float32(1), np.float64(0.1)),
        (np.array([]), np.ones((1, 2), np.int8)),
    ],
    ids=str,
)
@pytest.mark.parametrize("output", [False, True])
def test_without_the_row_that_widened_it_a_column_is_narrow_again(
    again, calls, tmp_path, usual, rare, output
):
    fn = lambda row: calls.add(row["x"]) or {"v": rare if row["x"] == 2 else usual}  # noqa: E731
    again(fn, numbers(5))
    ran = again(fn, {"x": [4, 1]}, output=tmp_path / "out" if output else None)
    # An empty array that has taken its neighbour's rank may not give it back.
    assert ran == [] or isinstance(usual, np.ndarray)


def test_an_answer_serves_one_row(inline, ask, calls):
    def answers(count):
        return list(inline.map(ask, {"x": [7] * count})["answer"]), len(calls.take())

    (one, _), (two, calls_for_two), (five, calls_for_five) = answers(1), answers(2), answers(5)
    assert (two[:1], five[:2], len(set(five)), calls_for_two, calls_for_five) == (one, two, 5, 1, 3)


def test_an_answer_serves_one_row_of_a_job_that_goes_on(make_pool, calls, tmp_path):
    def ask(row):
        assert row["x"] or (tmp_path / "fixed").exists()
        return {"answer": uuid.uuid4().hex}

    pool = make_pool(workers=0, shard_size=1)
    first = pool.map(ask, {"x": [7]})
    with pytest.raises(mapper.MapError):
        pool.map(ask, {"x": [7, 0, 7]})
    (tmp_path / "fixed").touch()
    answers = pool.map(ask, {"x": [7, 0, 7]})["answer"]
    assert answers[0] == first[0]["answer"] != answers[2]


@pytest.mark.parametrize("options", [{"with_indices": True}, {"seed": 1}], ids=str)
def test_the_index_is_one_of_the_values_read(again, calls, options):
    fn = lambda row, index=None: calls.add(row["x"]) or {"y": index or random.Random(0).random()}  # noqa: E731
    again(fn, numbers(4), **options)
    assert again(fn, {"x": [0, 2, 1, 3, 4]}, **options) == [1, 2, 4]


class Jitter:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, row):
        return {"y": self.generator.random()}


def torch_draw(row):
    import torch

    return {"y": torch.rand(1).item()}


@pytest.mark.parametrize(
    "fn",
    [
        lambda row: {"y": random.random()},
        lambda row: {"y": np.random.normal()},
        lambda row: {"y": np.random.default_rng().random()},
        lambda row: {"y": random.Random().random()},
        lambda row: {"id": uuid.uuid4().hex},
        Jitter,
        pytest.param(torch_draw, marks=[pytest.mark.torch, pytest.mark.slow]),
    ],
)
def test_rows_that_drew_random_numbers_are_reused_only_on_request(inline, fn):
    inline.map(fn, numbers(4))
    assert inline.map(fn, numbers(5)).history[-1].rows_reused == 0
    assert inline.map(fn, numbers(6), reuse="rows").history[-1].rows_reused == 6


def test_a_generator_that_the_row_seeds_is_no_chance(again, calls):
    fn = lambda row: calls.add(row["x"]) or {"y": np.random.default_rng(row["x"]).random()}  # noqa: E731
    again(fn, numbers(3))
    assert again(fn, numbers(4)) == [3]


def logging_batches(calls, result):
    return lambda batch: calls.add(batch["x"]) or result(batch["x"])


@pytest.mark.parametrize(
    ("method", "result"),
    [
        ("map", lambda xs: {"total": [sum(xs)] * len(xs)}),
        ("map", lambda xs: {"x": xs[:1]}),
        ("filter", lambda xs: [x > min(xs) for x in xs]),
    ],
)
def test_of_a_batched_job_only_whole_batches_that_are_the_same(again, calls, method, result):
    fn, options = logging_batches(calls, result), {"batched": True, "batch_size": 3}
    again(fn, numbers(8), method, **options)
    assert again(fn, {"x": [3, 4, 5, 0, 2, 1, 0, 1, 2, 6, 7]}, method, **options) == [[0, 2, 1]]


def test_the_partials_of_a_reduce(inline, calls):
    fn = logging_batches(calls, sum)
    inline.reduce(fn, int.__add__, numbers(4), batch_size=2)
    calls.take()
    assert (inline.reduce(fn, int.__add__, numbers(6), batch_size=2), calls.take()) == (15, [[4, 5]])


def test_with_rows_a_batch_holds_only_what_is_new(again, calls):
    fn = logging_batches(calls, lambda xs: {"y": [[x] * x for x in xs]})
    again(fn, numbers(6), batched=True, batch_size=4, reuse="rows")
    assert again(fn, {"x": [7, 5, 0, 6, 1, 2]}, batched=True, batch_size=5, reuse="rows") == [[7, 6]]


def test_with_rows_a_function_that_changes_their_number_is_still_right(again, calls):
    fn = logging_batches(calls, lambda xs: {"x": [x for x in xs for _ in range(1 + (x == 9))]})
    again(fn, numbers(4), batched=True, reuse="rows")
    assert again(fn, {"x": [1, 9, 2]}, batched=True, reuse="rows") == [[1, 9, 2], [9]]


def test_reuse_false_takes_no_row(again, double):
    again(double, numbers(3))
    assert again(double, numbers(4), reuse=False) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="reuse='all'"):
        again(double, numbers(4), reuse="all")


def test_the_answers_of_cache_false_replace_the_older_ones(inline, ask, calls):
    old = list(inline.map(ask, {"x": [1, 1, 2]})["answer"])
    [new] = inline.map(ask, {"x": [1]}, cache=False)["answer"]
    calls.take()
    later = list(inline.map(ask, {"x": [2, 1, 1]})["answer"])
    assert (later[:2], later[2] in old, calls.take()) == ([old[2], new], False, [1])
    assert (sorted(inline.map(ask, {"x": [1, 1, 2]})["answer"]), calls.take()) == (sorted(later), [])


def test_older_answers_stay_replaced_once_the_newer_are_deleted(inline, ask, tmp_path):
    old = inline.map(ask, {"x": [1, 2]})[0]["answer"]
    shutil.rmtree(inline.map(ask, {"x": [1]}, cache=False).path)
    assert main(["cache", "clean", "--older-than", "1d", "--cache-dir", str(tmp_path / "cache")]) == 0
    assert inline.map(ask, {"x": [1, 3]})[0]["answer"] != old


def test_steps_that_share_a_version_do_not_answer_for_each_other(inline):
    def scaled(row, by):
        return {"y": row["x"] * by}

    inline.map(lambda row: {"y": row["x"] + 1}, numbers(2), version="1")
    assert inline.map(lambda row: {"y": row["x"] + 2}, numbers(3), version="1")["y"] == [2, 3, 4]
    inline.map(scaled, numbers(4), fn_kwargs={"by": 2}, version="1")
    assert inline.map(scaled, numbers(5), fn_kwargs={"by": 3}, version="1")["y"] == [0, 3, 6, 9, 12]
    assert inline.map(scaled, numbers(6), fn_kwargs={"by": 3}, version="1").history[0].rows_reused == 5


def test_a_reused_row_depends_on_the_files_and_variables_of_its_call(again, calls, tmp_path, monkeypatch):
    def fn(row):
        calls.add(row["x"])
        return {"y": Path(f"{tmp_path}/{row['x']}.txt").read_text() + os.environ["SUFFIX"]}

    monkeypatch.setenv("SUFFIX", "a")
    for x in range(2):
        (tmp_path / f"{x}.txt").write_text("old")
    again(fn, numbers(2))
    assert again(fn, {"x": [1]}) == []
    (tmp_path / "1.txt").write_text("newer")
    assert again(fn, {"x": [1]}) == [1]
    assert again(fn, {"x": [1, 1]}) == [1]
    monkeypatch.setenv("SUFFIX", "b")
    assert again(fn, {"x": [1, 1]}) == [1, 1]


@pytest.mark.parametrize("output", [None, "out"])
def test_from_a_job_that_failed_on_a_row_that_is_then_put_right(again, inline, calls, tmp_path, output):
    fn = lambda row: calls.add(row["x"]) or {"y": 6 // row["x"]}  # noqa: E731
    where = {"output": tmp_path / output, "if_changed": "restart"} if output else {}
    with pytest.raises(mapper.MapError):
        inline.map(fn, {"x": [1, 2, 0, 3]}, **where)
    calls.take()
    assert again(fn, {"x": [2, 1, 6, 3]}, **where) == [3, 6]
    assert not output or sorted((tmp_path / output).iterdir())[-1].name == "_manifest.json"


def test_from_an_output_into_the_cache_and_on_once_that_is_gone(again, double, tmp_path):
    again(double, numbers(4), output=tmp_path / "out")
    assert again(double, {"x": [3, 0, 9]}) == [9]
    shutil.rmtree(tmp_path / "out")
    assert again(double, {"x": [9, 3, 1]}) == [1]


def test_images_that_an_output_embedded_stay_paths_in_the_cache(again, calls, tmp_path):
    (tmp_path / "a.png").write_bytes(b"not looked at")
    fn = lambda row: calls.add(row["x"]) or {"image": str(tmp_path / "a.png")}  # noqa: E731
    options = {"schema": {"image": mapper.Image()}}
    again(fn, numbers(2), output=tmp_path / "first", **options)
    cached = mapper.Pool(workers=0, cache_dir=tmp_path / "cache", progress=False).map(
        fn, numbers(3), **options
    )
    assert [one["bytes"] for one in cached.to_arrow()["image"].to_pylist()] == [None] * 3
    calls.take()
    assert again(fn, {"x": [2, 1]}, output=tmp_path / "second", **options) == []


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_unseen(path):
    before, data = path.stat(), path.read_bytes()
    path.write_bytes(data.replace((1234).to_bytes(8, "little"), (1235).to_bytes(8, "little")))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("results/*/_layers/*", Path.unlink),
        ("results/*/_layers/*", cut_short),
        ("results/*/_layers/*", flip_unseen),
        ("results/*/_manifest.json", cut_short),
        ("results/*/_manifest.json", Path.unlink),
        ("answers/*/*/0*", cut_short),
        ("answers/*/*/job.json", cut_short),
    ],
)
def test_a_damaged_earlier_job_costs_time(again, double, tmp_path, pattern, harm):
    again(double, {"x": [617, 1]})
    for path in (tmp_path / "cache").glob(pattern):
        harm(path)
    assert 617 in again(double, {"x": [1, 617, 2]})
    again(double, {"x": [617, 1]})


@pytest.mark.parametrize("rows", [[9, 0, 1, 2], [2, 1, 0]])
def test_an_earlier_job_that_is_deleted_once_its_rows_are_found(
    make_pool, double, calls, tmp_path, monkeypatch, rows
):
    def found_and_lost(matcher):
        matches = find(matcher)
        shutil.rmtree(*(tmp_path / "cache/results").glob("*/_layers"))
        return matches

    pool, find = make_pool(shard_size=2), Matcher.matches
    pool.map(double, numbers(4))
    calls.take()
    monkeypatch.setattr(Matcher, "matches", found_and_lost)
    assert (pool.map(double, {"x": rows})["y"], set(calls.take())) == ([2 * x for x in rows], set(rows))


def test_no_model_is_loaded_where_every_row_is_answered(pool, calls):
    class Model:
        def __init__(self):
            calls.add("loaded")

        def __call__(self, row):
            return {"y": row["x"]}

    pool.map(Model, numbers(4))
    calls.take()
    assert (pool.map(Model, {"x": [3, 1]})["y"], calls.take()) == ([3, 1], [])


def test_the_progress_line_says_how_many_ran_and_were_reused(make_pool, double, capsys):
    pool = make_pool(workers=0, progress=True)
    pool.map(double, numbers(3))
    pool.map(double, numbers(5))
    assert "2 run, 3 reused, done in" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("rows", [3000, slow(150_000)])
def test_many_rows_by_workers(pool, rows):
    def fn(row):
        deadline = time.perf_counter() + 25e-6
        while time.perf_counter() < deadline:
            pass
        return {"length": len(row["text"])}

    texts = [f"{number % (rows // 2)}".rjust(number % 300) for number in range(rows)]
    pool.map(fn, {"text": texts})
    texts[::100] = [f"new {number}" for number in range(rows // 100)]
    random.Random(0).shuffle(texts)
    result = pool.map(fn, {"text": texts})
    assert (result["length"], result.history[0].rows_run) == (list(map(len, texts)), rows // 100)


class TestAStepThatGivesTheSameRows:
    @pytest.fixture
    def pipeline(self, make_pool, calls, tmp_path):
        """Two more steps follow, one of which draws at random. Gives their calls, and the last result."""

        def run(first, shard_size, output=None, **options):
            pool = make_pool(workers=0, durable=False, shard_size=shard_size)
            data = pool.map(first, numbers(10), **options).shuffle(0)
            data = pool.map(
                lambda row: calls.add(2) or {"r": random.random()}, data, output=output and tmp_path / "2"
            )
            data = pool.filter(
                lambda row: calls.add(3) or True, data, output=output and tmp_path / "3", reuse=False
            )
            return calls.take(), data[:]

        return run

    @pytest.mark.parametrize("output", [None, True])
    def test_leaves_later_steps_finished(self, pipeline, output):
        _, rows = pipeline(lambda row: {"y": str(row["x"])}, 3, output)
        assert pipeline(lambda row: {"y": f"{row['x']}"}, 4, output) == ([], rows)
        assert pipeline(lambda row: {"y": f"{row['x']}"}, 5, output, cache=False) == ([], rows)

    def test_leaves_an_output_finished_after_the_cache_is_cleaned(self, pipeline, tmp_path):
        _, rows = pipeline(lambda row: {"y": 1}, 3, True)
        shards = shards_of(tmp_path / "2")
        assert main(["cache", "clean", "--all", "--cache-dir", str(tmp_path / "cache")]) == 0
        assert (pipeline(lambda row: {"y": 1}, 4, True), shards_of(tmp_path / "2")) == (([], rows), shards)

    @pytest.mark.parametrize("other", [lambda x: int(x != 9), lambda x: 1.0])
    def test_is_not_taken_for_one_that_gives_others(self, pipeline, other):
        pipeline(lambda row: {"y": 1}, 3, True)
        with pytest.raises(mapper.OutputError, match="holds another job"):
            pipeline(lambda row: {"y": other(row["x"])}, 3, True)


def test_a_result_that_rests_on_the_promise_of_rows_is_not_taken_without_it(inline, tmp_path):
    fn = lambda batch: {"total": [sum(batch["x"])] * len(batch["x"])}  # noqa: E731
    inline.map(fn, {"x": [1]}, batched=True, reuse="rows")
    for where in ({}, {"output": tmp_path / "out"}):
        assert inline.map(fn, {"x": [1, 2]}, batched=True, reuse="rows", **where)["total"] == [1, 2]
    assert inline.map(fn, {"x": [1, 2]}, batched=True)["total"] == [3, 3]
    with pytest.raises(mapper.OutputError, match='under reuse="rows"'):
        inline.map(fn, {"x": [1, 2]}, batched=True, **where)


def test_cache_false_replaces_an_answer_that_read_other_columns(inline, tmp_path):
    fn = lambda row: {"y": row["x"] if (tmp_path / "mended").exists() else -1}  # noqa: E731
    inline.map(fn, numbers(3))
    (tmp_path / "mended").touch()
    inline.map(fn, {"x": [1]}, cache=False)
    assert inline.map(fn, numbers(3))["y"] == [-1, 1, -1]


class Lookup:
    def __init__(self, table):
        self.table = table

    def __call__(self, row):
        return {"y": self.table[row["x"]]}


def test_under_one_version_instances_and_large_arguments_are_told_apart(inline):
    for rows, shift in enumerate((0, 5, 5), 2):
        table = list(range(shift, shift + 1000))
        results = (
            inline.map(Lookup(table), numbers(rows), version="a"),
            inline.map(Lookup, numbers(rows), fn_kwargs={"table": table}, version="b"),
        )
        assert [(list(one["y"]), one.history[0].rows_reused) for one in results] == [
            (table[:rows], 3 * (rows == 4))
        ] * 2


def test_an_arrow_table_shows_its_metadata(again):
    fn = lambda rows: {"unit": [rows.schema.metadata[b"unit"]] * len(rows)}  # noqa: E731
    for unit in ("m", "km"):
        again(fn, pa.table(numbers(2), metadata={"unit": unit}), batched=True, format="arrow")


def test_a_declared_column_that_some_rows_keep(again, calls):
    fn = lambda row: calls.add(row["x"]) or ({"note": "odd"} if row["x"] % 2 else {})  # noqa: E731
    again(fn, {"x": [0, 1], "note": ["a", "b"]}, schema={"note": pa.string()})
    assert again(fn, {"x": [1, 0], "note": ["c", "d"]}, schema={"note": pa.string()}) == []


def test_a_cache_that_has_moved(again, double, make_pool, tmp_path):
    again(double, numbers(3))
    moved = shutil.move(tmp_path / "cache", tmp_path / "mounted")
    assert again(double, numbers(4), pool=make_pool(workers=0, cache_dir=moved)) == [3]
