"""`sort`, `mix` and `for_rank`."""

import datetime
import decimal
import json
import pickle
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import REPOSITORY, files_in, numbers, replace_unseen
from hypothesis import given
from hypothesis import strategies as st

import mapper


def plainly_sorted(columns, reverse):
    order = list(range(len(columns[0])))
    for values, flag in reversed(list(zip(columns, reverse, strict=True))):
        present = sorted(
            (row for row in order if values[row] is not None), key=values.__getitem__, reverse=flag
        )
        order = present + [row for row in order if values[row] is None]
    return order


@given(
    st.lists(
        st.tuples(st.sampled_from([None, -1, 0, 7]), st.sampled_from([None, "", "Z", "a", "é"])), min_size=1
    ),
    st.lists(st.booleans(), min_size=2, max_size=2),
)
def test_sort_is_stable_and_puts_nulls_last_in_either_direction(rows, reverse):
    a, b = map(list, zip(*rows, strict=True))
    data = mapper.load({"a": a, "b.c": b, "row": list(range(len(a)))})
    assert list(data.sort(["a", "b.c"], reverse)["row"]) == plainly_sorted([a, b], reverse)
    assert list(data.sort("b.c", reverse[0])["row"]) == plainly_sorted([b], reverse[:1])


@pytest.mark.parametrize(
    "ascending",
    [
        pa.array([False, True]),
        pa.array([1, 2**63], pa.uint64()),
        pa.array(np.array([-1, 0.5], "f2")),
        pa.array([decimal.Decimal("-1.5"), decimal.Decimal("0.5")], pa.decimal32(3, 1)),
        pa.array(["a", "b"], pa.string_view()),
        pa.array([b"\x01\xff", b"\xff\x01"], pa.binary(2)),
        pa.array([uuid.UUID(int=1).bytes, uuid.UUID(int=256).bytes], pa.uuid()),
        pa.array([datetime.date(1960, 1, 1), datetime.date(2020, 1, 1)]),
        pa.array([-1, 1], pa.timestamp("s", "UTC")),
        pa.array([-1, 1], pa.duration("ms")),
        pa.DictionaryArray.from_arrays([1, 0], ["b", "a"]),
        pa.DictionaryArray.from_arrays([0, 1], ["low", "high"], ordered=True),
    ],
    ids=lambda array: str(array.type),
)
def test_sort_takes_every_type_that_has_an_order(ascending):
    values = pa.chunked_array([pa.nulls(1, ascending.type), ascending[1:], ascending[:1]])
    assert list(mapper.load(pa.table({"v": values, "row": [0, 1, 2]})).sort("v")["row"]) == [2, 1, 0]


def test_nan_comes_after_numbers_and_before_nulls():
    data = mapper.load({"v": [None, float("nan"), 1.0, float("inf")], "row": [0, 1, 2, 3]})
    assert [list(data.sort("v", flag)["row"]) for flag in (False, True)] == [[2, 3, 1, 0], [3, 2, 1, 0]]


def test_categories_whose_orders_differ_are_refused():
    parts = [
        pa.DictionaryArray.from_arrays([0, 1], names, ordered=True) for names in (["a", "b"], ["b", "a"])
    ]
    data = mapper.load(pa.table({"v": pa.chunked_array(parts)}))
    with pytest.raises(mapper.SchemaError, match="cast_column"):
        data.sort("v")
    assert list(data.cast_column("v", pa.string()).sort("v")["v"]) == list("aabb")


@pytest.mark.parametrize("kind", ["random", "ascending", "equal"])
def test_keys_past_the_memory_limit_are_merged_from_disk(monkeypatch, tmp_path, kind):
    monkeypatch.setenv("MAPPER_MEMORY_LIMIT", "1MB")
    monkeypatch.setenv("MAPPER_CACHE_DIR", str(tmp_path))
    random, rows = np.random.default_rng(0), np.arange(20_000)
    a = {"random": random.integers(0, 50, len(rows)), "ascending": rows, "equal": rows * 0}[kind].tolist()
    b = [None if number < 5 else f"{number:20}" for number in random.integers(0, 50, len(rows))]
    data = mapper.load(pa.table({"a": a, "b": b, "row": rows}))
    assert data.sort(["a", "b"], [True, False]).to_arrow()["row"].to_pylist() == plainly_sorted(
        [a, b], [True, False]
    )
    assert list(files_in(tmp_path).values()) == [8 * len(rows) + 8]


def test_a_stored_order_serves_until_the_file_changes_and_a_job_over_it_resumes(
    inline, pool, tmp_path, capsys
):
    plain = {"compression": None, "use_dictionary": False, "write_statistics": False}
    pq.write_table(pa.table({"x": np.arange(20_000)[::-1]}), path := tmp_path / "in.parquet", **plain)
    assert [mapper.load(path).sort("x")[0] for _ in range(2)] == [{"x": 0}] * 2
    assert capsys.readouterr().err.count("sort: 100%") == 1
    with replace_unseen(path):
        pq.write_table(pa.table({"x": np.arange(20_000)}), path, **plain)
    ordered = mapper.load(path).sort("x")
    assert pickle.loads(pickle.dumps(ordered))[0] == {"x": 0}

    def needs_a_file(batch):
        assert batch["x"][0] < 5000 or (tmp_path / "there").exists()

    with pytest.raises(mapper.MapError):
        inline.map(needs_a_file, ordered, batched=True, output=tmp_path / "out")
    (tmp_path / "there").touch()
    assert pool.resume(tmp_path / "out").to_arrow()["x"].to_pylist() == list(range(20_000))


def tagged(**sizes):
    return [{"tag": [tag] * size, **numbers(size)} for tag, size in sizes.items()]


def drawn(mixed):
    columns = mixed[:]
    return list(zip(columns["tag"], columns["x"], strict=True))


@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0.1, 10)), min_size=1, max_size=4), st.integers(0, 9))
def test_every_start_of_a_mix_is_in_proportion_and_it_ends_when_one_runs_out(parts, seed):
    sizes, weights = zip(*parts, strict=True)
    tags = "abcd"[: len(parts)]
    datasets = tagged(**dict(zip(tags, sizes, strict=True)))
    rows, longer = (
        drawn(mapper.mix(datasets, weights, seed)),
        drawn(mapper.mix(datasets, weights, seed, rows=250)),
    )
    assert (len(longer), longer[: len(rows)]) == (250, rows)
    assert len(set(rows)) == len(rows)
    assert any((tag, size - 1) in rows for tag, size in zip(tags, sizes, strict=True))
    for tag, size, weight in zip(tags, sizes, weights, strict=True):
        own = [x for name, x in longer if name == tag]
        assert own == [turn % size for turn in range(len(own))]
        counts = np.cumsum([name == tag for name, _ in longer])
        assert np.abs(counts - np.arange(1, 251) * weight / sum(weights)).max() <= len(parts)


def test_a_mix_follows_its_seed_and_more_data_leaves_its_start():
    first, other = (drawn(mapper.mix(tagged(a=30, b=90), [1, 3], seed)) for seed in (0, 1))
    assert (first != other, sorted(first) == sorted(other), len(first)) == (True, True, 120)
    assert drawn(mapper.mix(tagged(a=50, b=200), np.array([0.25, 0.75]), 0))[:120] == first


def test_a_mix_widens_its_columns_as_concat_does():
    mixed = mapper.mix([{"x": [1]}, {"x": [0.5], "y": ["a"]}], [1, 1], 0)
    assert sorted(mixed, key=lambda row: row["x"]) == [{"x": 0.5, "y": "a"}, {"x": 1.0, "y": None}]


@given(st.integers(0, 40), st.integers(1, 5), st.sampled_from([None, 0, 3]), st.integers(0, 40))
def test_ranks_take_turns_through_the_order_and_have_one_length(rows, world_size, seed, start):
    data, start = mapper.load({"x": np.arange(rows)}), min(start, rows)
    order = list((data if seed is None else data.shuffle(seed))["x"])[start:]
    ranks = [list(data.for_rank(rank, world_size, seed, start)["x"]) for rank in range(world_size)]
    assert [x for step in zip(*ranks, strict=True) for x in step] == order[
        : len(order) - len(order) % world_size
    ]


TRAIN = """
import json, os, signal, sys
import torch, torch.distributed as dist
import mapper

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
start = json.load(open("checkpoint")) if os.path.exists("checkpoint") else 0
rows = mapper.load("data.parquet").for_rank(rank, ranks, seed=5, start=start).with_format("torch")
for step, batch in enumerate(torch.utils.data.DataLoader(rows, batch_size=4)):
    if step == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)
    gathered = [torch.empty_like(batch["x"]) for _ in range(ranks)]
    dist.all_gather(gathered, batch["x"])  # It hangs or fails unless all ranks have this step, at this size.
    start += ranks * len(batch["x"])
    if rank == 0:
        with open("seen", "a") as seen, open("checkpoint", "w") as checkpoint:
            print(*torch.stack(gathered).T.flatten().tolist(), file=seen)
            json.dump(start, checkpoint)
    dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.torch
def test_training_that_is_killed_on_two_ranks_goes_on_on_three(scripts, tmp_path):
    (data := mapper.load(numbers(101))).to_parquet(tmp_path / "data.parquet")
    script, offline = scripts.write("train.py", TRAIN), [str(REPOSITORY / "benchmarks" / "offline")]
    for ranks, dies_at, code in ((2, 3, 1), (3, -1, 0)):
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
        scripts.python(
            *torchrun, script, dies_at, wrapper=offline, code=code, env={"GLOO_SOCKET_IFNAME": "lo"}
        )
        assert json.loads((tmp_path / "checkpoint").read_text()) == {2: 24, 3: 99}[ranks]
    assert list(map(int, (tmp_path / "seen").read_text().split())) == list(data.shuffle(5)["x"])[:99]
