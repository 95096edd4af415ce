"""Views and concatenations, composed in any order."""

import pickle
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, slow, write_arrow

import mapper


def table_of(start, stop):
    return pa.table({"x": range(start, stop), "s": [f"row {x}" for x in range(start, stop)]})


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    pq.write_table(table_of(20, 40), folder / "b.parquet", row_group_size=6)
    (folder / "c.csv").write_text("x,s\n" + "".join(f"{x},row {x}\n" for x in range(60, 70)))
    with mapper.Pool(workers=0, shard_size=4, progress=False) as pool:
        result = pool.map(lambda row: None, table_of(40, 60))
    files = [
        write_arrow(folder / "a.arrow", table_of(10, 20), stream=True, rows_a_batch=3),
        folder / "b.parquet",
        folder / "c.csv",
    ]
    return [mapper.load(table_of(0, 10)), *map(mapper.load, files), result]


def compose(pick, sources, depth):
    """A random view, and the rows that plain lists give for it."""
    if not depth:
        data = pick.choice(sources)
        return data, [{"x": x, "s": f"row {x}"} for x in range(data[0]["x"], data[0]["x"] + len(data))]
    data, rows = compose(pick, sources, depth - 1)
    step, names = pick.randrange(7), data.column_names
    if step == 0 and rows:
        indices = pick.choices(range(-len(rows), len(rows)), k=pick.randrange(25))
        return data.select(indices), [rows[index] for index in indices]
    if step == 1:
        key = slice(pick.choice([None, 2, -5]), pick.choice([None, 1, 15]), pick.choice([1, 1, 2, -1, -3]))
        return data.select(range(len(rows))[key]), rows[key]
    if step == 2:
        return data.shuffle(seed=7), [
            rows[index] for index in np.random.default_rng(7).permutation(len(rows))
        ]
    if step == 3:
        return data.shard(3, 1), [rows[index] for index in np.array_split(np.arange(len(rows)), 3)[1]]
    if step == 4:
        old = pick.choice(names)
        new = f"{old}{depth}{len(names)}_"
        return data.rename_columns({old: new}), [
            {new if k == old else k: v for k, v in row.items()} for row in rows
        ]
    if step == 5 and len(names) > 1:
        gone = pick.choice(names)
        return data.remove_columns(gone), [{k: v for k, v in row.items() if k != gone} for row in rows]
    other, more = compose(pick, sources, depth - 1)
    joined = mapper.concat([data, other])
    return joined, [{name: row.get(name) for name in joined.column_names} for row in rows + more]


@pytest.mark.parametrize("seeds", [range(30), slow(range(30, 120))], ids=str)
def test_any_composition_reads_pickles_and_maps_as_plain_lists_would(sources, shardings, seeds):
    for seed in seeds:
        pick = random.Random(seed)
        data, rows = compose(pick, sources, depth=pick.randint(1, 4))
        indices = pick.choices(range(len(rows)), k=5) if rows else []
        assert list(data) == data.to_arrow().to_pylist() == list(pickle.loads(pickle.dumps(data))) == rows, (
            seed
        )
        assert (
            [data[index] for index in indices]
            == data.__getitems__(indices)
            == [rows[index] for index in indices]
        ), seed
        assert all(data[name] == [row[name] for row in rows] for name in data.column_names), seed
        result = shardings[0 if seed % 15 == 0 else 2].map(
            lambda row, index: {"i": index}, data, with_indices=True
        )
        assert (list(result), data.path) == ([{**row, "i": index} for index, row in enumerate(rows)], None), (
            seed
        )


def test_a_job_over_a_view_copies_no_row_and_resumes_from_its_folder(sources, pool, tmp_path):
    view = mapper.concat(
        [sources[2].shuffle(1), sources[3].rename_columns({"s": "t"}), sources[4].shard(2, 1)]
    )
    with pytest.raises(mapper.MapError) as caught:
        pool.map(lambda row: {"y": row["x"] == 65 and (tmp_path / "fixed").read_text() or ""}, view)  # noqa: RUF021
    assert [path.suffix for path in (caught.value.path / "_mapper/inputs").iterdir()] == [".indices"]
    (tmp_path / "fixed").touch()
    assert list(pool.resume(caught.value.path).remove_columns("y")) == list(view)


def test_different_views_are_different_inputs(sources, make_pool):
    data, pool = sources[4], make_pool(workers=0)
    views = [
        data,
        data.shuffle(1),
        data.shuffle(2),
        data.shard(2, 0),
        data.shard(2, 1),
        data.select_columns("x"),
        mapper.concat([data, data]),
    ]
    paths = [pool.map(lambda row: None, view).path for view in [*views, data.shuffle(1)]]
    assert (len(set(paths)), paths[-1]) == (len(views), paths[1])


def test_splitting_and_shuffling_give_the_rows_that_datasets_gives():
    import datasets

    ours, theirs = mapper.load(numbers(23)), datasets.Dataset.from_dict(numbers(23))
    assert ours.shuffle(5)[:] == theirs.shuffle(seed=5)[:]
    assert ours.shard(4, 2)[:] == theirs.shard(4, 2)[:]
    for options in (
        {"seed": 1},
        {"test_size": 0.1, "seed": 2},
        {"train_size": 5, "seed": 3},
        {"test_size": 4, "train_size": 0.5, "shuffle": False},
    ):
        found, expected = ours.train_test_split(**options), theirs.train_test_split(**options)
        assert {name: split[:] for name, split in found.items()} == {
            name: split[:] for name, split in expected.items()
        }


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda data: data.select([3]), IndexError),
        (lambda data: data.select(range(4)), IndexError),
        (lambda data: data.select([True, False, True]), TypeError),
        (lambda data: data.shard(2, 2), ValueError),
        (lambda data: data.train_test_split(test_size=3), ValueError),
        (lambda data: data.remove_columns("z"), ValueError),
        (lambda data: data.rename_columns({"x": "s"}), ValueError),
        (lambda data: mapper.concat([]), ValueError),
        (lambda data: mapper.concat(data), ValueError),
    ],
)
def test_an_impossible_view_is_refused(call, error):
    with pytest.raises(error):
        call(mapper.load(table_of(0, 3)))


def test_concat_matches_by_name_and_widens_as_map_does():
    first = pa.table({"n": pa.array([1], pa.int8()), "s": pa.array([None], pa.int64()), "d": [{"a": 1}]})
    second = {"late": [True], "d": [{"b": "x"}], "s": ["text"], "n": [0.5]}
    assert repr(list(mapper.concat([first, second]))) == repr(
        [
            {"n": 1.0, "s": None, "d": {"a": 1, "b": None}, "late": None},
            {"n": 0.5, "s": "text", "d": {"a": None, "b": "x"}, "late": True},
        ]
    )
    for values, words in ((["007"], "int64 at row 0 and string at row 2"), ([0.5], str(2**60))):
        with pytest.raises(mapper.SchemaError, match=f"{words}.*dataset 0 and dataset 1"):
            mapper.concat([{"n": [1, 2**60]}, {"n": values}])


def test_concat_of_tensors_with_different_shapes():
    parts = [
        {"v": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, rows, 2), np.float32))}
        for rows in (2, 3)
    ]
    assert [(one.dtype, one.shape) for one in mapper.concat(parts)["v"]] == [
        (np.float32, (2, 2)),
        (np.float32, (3, 2)),
    ]


@pytest.mark.torch
@pytest.mark.parametrize("context", ["fork", slow("spawn")])
def test_a_view_works_in_a_shuffled_data_loader_with_workers(scripts, context):
    done = scripts.run(f"""
        import numpy as np, torch, mapper
        if __name__ == "__main__":
            with mapper.Pool(workers=0, shard_size=7) as pool:
                result = pool.map(lambda row: {{"v": np.full((2, 3), row["x"], np.float32)}}, {{"x": range(50)}})
            view = mapper.concat([result.shard(2, 1), result.shard(2, 0).shuffle(0)]).with_format("torch")
            view[0]
            options = dict(shuffle=True, num_workers=2, multiprocessing_context={context!r})
            loader = torch.utils.data.DataLoader(view, 8, **options)
            batches = list(loader)
            seen = torch.cat([batch["x"] for batch in batches]).tolist()
            print(sorted(seen) == list(range(50)), all((b["v"] == b["x"][:, None, None]).all() for b in batches))
    """)
    assert done.stdout == "True True\n"


@pytest.mark.parametrize("names", ["cba", "ca"])
def test_columns_in_another_order_keep_their_own_values(make_pool, tmp_path, names):
    table = pa.table(
        {name: range(start, start + 40) for name, start in zip("abc", (0, 100, 200), strict=True)}
    )
    pq.write_table(table, parquet := tmp_path / "t.parquet")
    pool = make_pool(workers=0)
    layered = pool.filter(lambda row: True, pool.map(lambda row: {"c": row["c"] + 0}, parquet))
    sources = [mapper.load(parquet), mapper.load(write_arrow(tmp_path / "t.arrow", table)), layered]
    sources.append(mapper.concat([sources[0].select(range(9)), layered.select(range(9, 40))]))
    for order in (list(range(40)), [(7 * row) % 40 for row in range(40)]):
        expected = table.select(list(names)).take(order)
        for source in sources:
            view = (source.select(order) if order[1] > 1 else source).select_columns(list(names))
            assert (
                list(view[:].items())
                == list(view[list(range(40))].items())
                == [*expected.to_pydict().items()]
            )
            assert list(view) == view.__getitems__(range(40)) == [view[row] for row in range(40)]
            assert list(view) == expected.to_pylist()
