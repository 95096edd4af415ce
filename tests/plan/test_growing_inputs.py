"""A folder that gains, changes or loses files: only the rows that must run again do."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import manifest_of, slow

import mapper
from mapper.sources import tracing

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    for number in (2, 4, 6):
        write(tmp_path / "data", number)
    return tmp_path / "data"


def rows_of(number, count=5):
    return [10 * number + row for row in range(count)]


def write(folder, number, count=5, type_=None):
    pq.write_table(pa.table({"x": pa.array(rows_of(number, count), type_)}), folder / f"{number}.parquet")


@pytest.fixture(params=["cached", "restart"])
def again(request, make_pool, folder, calls, tmp_path):
    """Runs the job, checks it against one from scratch, and gives the rows that it called the function for.

    With `reuse=False`, which goes by files alone.
    """
    where = {"output": tmp_path / "out", "if_changed": "restart"} if request.param == "restart" else {}
    pool, fresh = make_pool(), make_pool(workers=0)

    def run(fn, method="map", **options):
        result = getattr(pool, method)(fn, folder, reuse=False, **where, **options)
        called = sorted(calls.take())
        expected = getattr(fresh, method)(
            fn, folder, output=tmp_path / "fresh", cache=False, if_changed="restart", **options
        )
        calls.take()
        assert (result.to_arrow(), [one.row for one in result.failures]) == (
            expected.to_arrow(),
            [one.row for one in expected.failures],
        )
        return called

    return run


@pytest.mark.parametrize("method", ["map", "filter"])
def test_only_new_and_changed_files_run(again, folder, calls, method):
    def fn(row):
        calls.add(row["x"])
        result = {"y": 0.5, "rare": True} if row["x"] == 41 else {"y": 1 // (row["x"] != 62)}
        return result if method == "map" else row["x"] % 2

    assert len(again(fn, method, on_error="skip")) == 15
    write(folder, 1)
    assert again(fn, method, on_error="skip") == rows_of(1)
    write(folder, 2, count=3)
    assert again(fn, method, on_error="skip") == rows_of(2, 3)
    (folder / "4.parquet").unlink()  # And with it the only float, and the only `rare`.
    assert again(fn, method, on_error="skip") == []


@pytest.mark.parametrize("options", [{"with_indices": True}, slow({"seed": 0})], ids=str)
def test_rows_that_moved_run_again_where_position_matters(again, folder, calls, options):
    fn = lambda row, index=None: (calls.add(row["x"]), {"i": index})[1]  # noqa: E731
    again(fn, **options)
    write(folder, 5)
    assert again(fn, **options) == rows_of(5) + rows_of(6)


def test_a_short_last_batch_runs_again_with_the_rows_that_follow_it(again, folder, calls):
    def fn(batch):
        for x in batch["x"]:
            calls.add(x)
        return {"n": [len(batch["x"])] * len(batch["x"])}

    again(fn, batched=True, batch_size=4)
    write(folder, 8)
    assert again(fn, batched=True, batch_size=4) == rows_of(6)[2:] + rows_of(8)


def test_everything_runs_again_if_a_new_file_changes_what_the_function_sees(again, folder, calls):
    fn = lambda row: (calls.add(row["x"]), {"text": str(row["x"])})[1]  # noqa: E731
    again(fn)
    write(folder, 8, type_=pa.float64())
    assert len(again(fn)) == 20


def test_the_earlier_result_stays_whole(pool, folder):
    first = pool.map(lambda row: None, folder)
    write(folder, 1)
    second = pool.map(lambda row: None, folder)
    assert (len(list(mapper.load(first.path))), second["x"][:6]) == (15, [*rows_of(1), 20])


@pytest.mark.parametrize("again", ["cached"], indirect=True)
def test_many_small_files_share_shards_and_copies_and_most_outlast_a_change(
    again, folder, calls, tmp_path, monkeypatch
):
    def fn(row):
        calls.add(row["x"])
        return {"y": -row["x"]}

    def copies():
        return set((tmp_path / "cache/copies").glob("*.arrow"))

    monkeypatch.setattr(tracing, "RUN_FILES", 20)
    for number in range(7, 400):
        write(folder, number, count=1)
    again(fn)
    before, [result] = copies(), (tmp_path / "cache").glob("*/*/_manifest.json")
    assert len(manifest_of(result.parent)["layers"]["segments"]) < 200
    assert 3 < len(before) < 60
    write(folder, 200, count=2)
    assert {2000, 2001} <= set(called := again(fn))
    assert rows_of(2)[0] not in called
    assert len(copies() - before) in (1, 2)
