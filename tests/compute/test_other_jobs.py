"""filter, flat_map, reduce, classes and seeds."""

import functools
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from helpers import numbers, shards_of

import mapper
from mapper_workers.limits import process_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")

TABLE = pa.table(
    {"x": pa.array(range(10), pa.int8()), "s": pa.array("abcdeabcde").dictionary_encode()},
    metadata={"k": "v"},
)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda row: row["x"] % 3 == 0, {}),
        (lambda row: (row.clear(), None)[1] if row["x"] % 3 else "truthy", {}),
        (lambda x, index: x == index and x % 3 == 0, {"input_columns": "x", "with_indices": True}),
        (lambda batch: [x % 3 == 0 for x in batch["x"]], {"batched": True, "batch_size": 2}),
        (lambda batch: batch["x"] % 3 == 0, {"batched": True, "format": "numpy"}),
        (lambda frame: frame["x"] % 3 == 0, {"batched": True, "format": "pandas"}),
        (
            lambda table: pc.is_in(table["x"], pa.array([0, 3, 6, 9], pa.int8())),
            {"batched": True, "format": "arrow"},
        ),
    ],
)
def test_filter_keeps_rows_as_they_are(mapped, fn, options):
    result = mapped(fn, TABLE, "filter", **options)
    assert result.schema.equals(TABLE.schema, check_metadata=True)
    assert list(result) == TABLE.take([0, 3, 6, 9]).to_pylist()


def test_filter_may_keep_nothing_and_refuses_what_is_no_verdict(mapped, pool):
    nothing = mapped(lambda row: False, TABLE, "filter")
    assert (len(nothing), nothing.schema) == (0, TABLE.schema)
    for fn, options in (
        (lambda row: row, {}),
        (lambda batch: True, {"batched": True}),
        (lambda batch: [True], {"batched": True}),
    ):
        with pytest.raises(mapper.SchemaError, match="True or False"):
            pool.filter(fn, TABLE, **options)
    with pytest.raises(TypeError, match="filter has no argument 'remove_columns'"):
        pool.filter(bool, TABLE, remove_columns="x")


@pytest.mark.filterwarnings("ignore:the predicate returns nothing")
def test_a_filter_and_a_map_of_one_function_are_different_jobs(pool):
    nothing = lambda row: None  # noqa: E731
    assert (
        len(pool.map(nothing, TABLE)),
        len(pool.filter(nothing, TABLE)),
        len(pool.flat_map(nothing, TABLE)),
    ) == (10, 0, 0)


def test_flat_map_gives_any_number_of_rows_without_the_inputs_columns(mapped):
    def explode(row):
        reused = {}
        for copy in range(row["x"] % 3):
            reused.update(n=row["x"] / 2 if copy else row["x"], **({"late": True} if row["x"] > 4 else {}))
            yield reused

    assert mapped(explode, TABLE[:6], "flat_map")[:] == {
        "n": [1, 2, 1.0, 4, 5, 2.5],
        "late": [None] * 4 + [True] * 2,
    }
    assert mapped(lambda row: [row, row], TABLE[:2], "flat_map")[:] == {"x": [0, 0, 1, 1], "s": list("aabb")}
    for wrong in ({"n": [1]}, [1], 5):
        with pytest.raises(mapper.SchemaError, match="row 0"):
            mapped(lambda row: wrong, TABLE[:1], "flat_map")  # noqa: B023


@pytest.mark.slow
def test_one_row_that_yields_a_great_deal_runs_in_flat_memory(make_pool):
    def torrent(row):
        for _ in range(400):
            yield {"blob": os.urandom(10**6), "memory": process_bytes(os.getpid())}

    memory = make_pool(durable=False).flat_map(torrent, numbers(1))["memory"]
    assert (len(memory), max(memory) - min(memory) < 80e6) == (400, True)


@pytest.mark.parametrize("size", [10, 10**6])
@pytest.mark.parametrize("fault", [lambda: 1 // 0, lambda: {1}], ids=["raise", "unstorable"])
def test_a_row_that_fails_after_yielding_leaves_nothing(make_pool, size, fault):
    def explode(row):
        for copy in range(20):
            yield {
                "x": row["x"],
                "blob": bytes(size),
                **({"only_here": 1 if copy < 19 else fault()} if row["x"] == 2 else {}),
            }

    result = make_pool(shard_size=5).flat_map(explode, numbers(5), on_error="skip")
    assert (result.column_names, result["x"]) == (["x", "blob"], [x for x in (0, 1, 3, 4) for _ in range(20)])
    assert (
        [failure.row for failure in result.failures],
        len(list(result.path.iterdir())) - len(shards_of(result.path)),
    ) == ([2], 1)


@dataclass
class Span:
    text: str


def test_reduce_joins_in_row_order_over_a_fixed_tree(shardings):
    values = np.random.default_rng(0).normal(size=700) * 10.0 ** np.arange(-350, 350).clip(-12, 12)
    sums = {
        pool.reduce(lambda batch: sum(batch["v"]), float.__add__, {"v": values}, batch_size=50, cache=False)
        for pool in shardings
    }
    assert (len(sums), sums.pop()) == (1, pytest.approx(values.sum()))
    for pool in shardings:
        tree = pool.reduce(
            lambda s: Span(s[0]),
            lambda a, b: Span(f"({a.text}{b.text})"),
            {"s": list("abcde")},
            batch_size=1,
            input_columns="s",
            cache=False,
        )
        assert tree == Span("(((ab)(cd))e)")


@pytest.mark.any_backend(slow_on_ray=True)
def test_reduce_resumes_caches_and_skips(make_pool, calls, tmp_path):
    def total(batch):
        calls.add(batch["x"][0])
        assert 5 not in batch["x"] or (tmp_path / "fixed").exists()
        return sum(batch["x"])

    pool, options = make_pool(workers=1), {"batch_size": 2}
    with pytest.raises(mapper.MapError):
        pool.reduce(total, int.__add__, numbers(8), **options)
    (tmp_path / "fixed").touch()
    assert (
        pool.reduce(total, int.__add__, numbers(8), **options),
        pool.reduce(total, max, numbers(8), **options),
    ) == (28, 13)
    assert calls.seen() == [0, 2, 4, 4, 6]
    (tmp_path / "fixed").unlink()
    assert pool.reduce(total, int.__add__, numbers(8), on_error="skip") == 23
    with pytest.raises(mapper.InputError, match="nothing to reduce"):
        pool.reduce(total, max, numbers(0))


class Model:
    def __init__(self, calls, scale, leak_bytes=0, workers=1):
        calls.meet(workers)
        time.sleep(0.3)
        self.scale, self.leak_bytes, self.leaked = scale, leak_bytes, []

    def __call__(self, row):
        self.leaked.append(np.ones(self.leak_bytes, np.uint8))
        return {"y": row["x"] * self.scale}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.any_backend(slow_on_ray=True)
def test_a_class_is_built_once_a_worker(make_pool, calls, workers):
    result = make_pool(workers=workers, shard_size=1).map(
        Model, numbers(30), fn_kwargs={"calls": calls, "scale": 2, "workers": workers}
    )
    assert (result["y"], len(calls.seen()), os.getpid() in calls.seen()) == (
        list(range(0, 60, 2)),
        workers or 1,
        not workers,
    )


def test_a_worker_with_a_model_is_still_replaced_when_its_memory_grows(make_pool, calls):
    make_pool(workers=1, shard_size=1).map(
        Model, numbers(12), fn_kwargs={"calls": calls, "scale": 2, "leak_bytes": 40 * 10**6}
    )
    assert 2 <= len(calls.seen()) <= 4


def test_a_class_that_cannot_be_built_blames_no_row(pool):
    with pytest.raises(TypeError, match=r"Model cannot be called with.*'calls'"):
        pool.map(Model, numbers(1))
    with pytest.raises(TypeError, match="no __call__"):
        pool.map(Span, numbers(1))
    with pytest.raises(mapper.MapError, match=r"could not start.*AttributeError") as caught:
        pool.map(Model, numbers(9), fn_kwargs={"calls": None, "scale": 1}, on_error="skip")
    assert caught.value.failures == []


def draws(row):
    return {"python": random.random(), "numpy": np.random.random()}


def test_a_seed_gives_the_same_numbers_for_any_sharding(mapped):
    first, other = (mapped(draws, numbers(6), seed=seed)[:] for seed in (1, 2))
    assert len({*first["python"], *first["numpy"], *other["python"], *other["numpy"]}) == 24
    batches = mapped(
        lambda batch: {"v": np.random.random(len(batch["x"]))}, numbers(6), seed=1, batched=True, batch_size=2
    )
    assert len(set(batches["v"])) == 6
    assert 0 < len(mapped(lambda row: random.random() < 0.5, numbers(20), "filter", seed=0)) < 20


@pytest.mark.torch
@pytest.mark.slow
def test_a_seed_reaches_torch_even_when_the_function_imports_it(make_pool):
    def fn(row):
        import torch

        return {"v": torch.rand(1).item()}

    results = [
        make_pool(**settings).map(fn, numbers(3), seed=0, cache=False)[:]["v"]
        for settings in ({"workers": 0}, {"workers": 1, "start_method": "spawn"})
    ]
    assert (results[0], len(set(results[0]))) == (results[1], 3)


@pytest.mark.parametrize(
    ("visible", "per_worker", "expected"),
    [
        ("3,1", 1, ["3", "1"]),
        ("0,1", 0.5, ["0", "1", "0", "1"]),
        ("GPU-a, GPU-b,4,-1,5", 2, ["GPU-a,GPU-b"]),
        ("7", 1 / 3, ["7"] * 3),
    ],
)
def test_gpus_are_shared_out_within_those_that_the_caller_sees(
    make_pool, monkeypatch, tmp_path, visible, per_worker, expected
):
    (site := tmp_path / "site-packages").mkdir()
    (site / "looks_at_import.py").write_text("import os\nDEVICES = os.environ['CUDA_VISIBLE_DEVICES']")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    def fn(row, rank):
        import looks_at_import

        return {"rank": rank, "devices": looks_at_import.DEVICES}

    result = make_pool(workers=8, shard_size=1, gpus_per_worker=per_worker).map(
        fn, numbers(8), with_rank=True
    )
    assert {(row["rank"], row["devices"]) for row in result} == set(enumerate(expected))


def test_gpus_are_found_by_nvidia_smi_and_their_absence_is_a_clear_error(make_pool, monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=r"gpus_per_worker=0\.5, but this process can see none"):
        make_pool(gpus_per_worker=0.5)
    (tool := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU 0: A (UUID: GPU-a)\nGPU 1: B (UUID: GPU-b)\n  MIG 1g Device 0: (UUID: MIG-c)'"
    )
    tool.chmod(0o755)
    seen = make_pool(gpus_per_worker=2).map(
        functools.partial(lambda name, row: {"v": os.environ[name]}, "CUDA_VISIBLE_DEVICES"), numbers(1)
    )
    assert seen[0]["v"] == "0,MIG-c"
    with pytest.raises(ValueError, match="only 2"):
        make_pool(gpus_per_worker=3)
