import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers

import mapper


@pytest.fixture(scope="module")
def data():
    with mapper.Pool(workers=0, shard_size=3, progress=False) as pool:
        return pool.map(lambda row: {"s": str(row["x"])}, numbers(10))


def test_indexing_crosses_shards(data):
    assert (len(data), data.column_names, data.failures) == (10, ["x", "s"], [])
    assert data[4] == data[np.int64(4)] == data[-6] == {"x": 4, "s": "4"}
    for key in (slice(2, 8), slice(None, None, -3), slice(8, 2), slice(-2, 99)):
        assert data[key]["x"] == list(range(10))[key]
    assert data[[9, 0, 9, -1]]["s"] == data[np.array([9, 0, 9, 9])]["s"] == ["9", "0", "9", "9"]
    assert data[[]] == {"x": [], "s": []}


@pytest.mark.parametrize(
    ("key", "error"),
    [
        (10, IndexError),
        ([-11], IndexError),
        ("y", KeyError),
        (1.0, TypeError),
        (True, TypeError),
        (np.ones(10, bool), TypeError),
    ],
)
def test_a_wrong_key_is_refused(data, key, error):
    with pytest.raises(error):
        data[key]


def test_iteration(data):
    assert [row["x"] for row in data] == list(range(10))
    assert [batch["x"] for batch in data.iter(4)] == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with pytest.raises(ValueError, match="batch_size"):
        data.iter(0)


@pytest.mark.parametrize("format", ["python", "numpy", "pandas"])
def test_a_column_acts_as_a_list(data, format):
    column = data.with_format(format)["x"]
    assert (len(column), column[3], list(column[2:4]), sum(column), 7 in column) == (10, 3, [2, 3], 45, True)
    assert column == list(range(10))
    assert column != list(range(1, 11))
    assert np.asarray(column).tolist() == list(range(10))


def test_formats(data):
    assert data.with_format("arrow")[2:4] == pa.table({"x": [2, 3], "s": ["2", "3"]})
    assert data.with_format("pandas")[2].to_dict("records") == [{"x": 2, "s": "2"}]
    assert data.with_format("numpy").with_format(None)[2] == {"x": 2, "s": "2"}
    with pytest.raises(ValueError, match="Did you mean 'numpy'"):
        data.with_format("nunpy")


def test_to_arrow_copies_nothing(pool):
    result = pool.map(lambda row: {"v": np.ones(100_000)}, numbers(20))
    before = pa.total_allocated_bytes()
    table = result.to_arrow()
    assert table.nbytes > 16e6
    assert pa.total_allocated_bytes() - before < 1e5


def test_a_dataset_pickles_as_its_paths_or_as_its_own_rows(data):
    assert list(pickle.loads(pickle.dumps(data))) == list(data)
    pickled = pickle.dumps(mapper.load(pa.table(numbers(100_000))[5:7]).with_format("numpy"))
    assert len(pickled) < 2000
    assert repr(pickle.loads(pickled)[0]["x"]) == repr(np.int64(5))


def test_values_outlive_their_dataset_and_its_files(pool):
    result = pool.map(lambda row: {"v": np.arange(5)}, numbers(1))
    row, table = result[0], result.to_arrow()
    shutil.rmtree(result.path)
    del result
    assert row["v"].tolist() == table["v"][0].as_py() == [0, 1, 2, 3, 4]


def test_the_repr_shows_size_types_and_first_rows_and_keeps_text_as_text():
    data = mapper.load(
        {"<b>\x1b[2J": ["<script>" + "x" * 10**6, "a\nb"], "v": [np.ones((2, 3), np.float32)] * 2}
    )
    text, markup = repr(data), data._repr_html_()
    assert text.splitlines()[0] == "Dataset: 2 rows, 2 columns"
    assert all(word in text for word in ("array<float32, ? x ?>", "float32[2, 3]", r"'a\nb'"))
    assert (len(text.splitlines()), "\x1b" in text, len(text) < 400) == (3, False, True)
    assert ("<table>" in markup, "<script>" in markup, "<b>" in markup) == (True, False, False)
