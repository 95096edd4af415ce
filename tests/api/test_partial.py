"""Reading a job that is running, failed or killed."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import listing, numbers, slow, wait_until

import mapper
from mapper.cli import main

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MAPPER_CACHE_DIR", str(tmp_path / "cache"))


def failed(call, *arguments, **options):
    with pytest.raises(mapper.MapError) as caught:
        call(*arguments, on_error="defer", **options)
    return caught.value.path


class Switch:
    """Makes some rows fail until it is mended. A file that the job itself has not read decides."""

    def __init__(self, folder, rows):
        self.path, self.rows = os.fspath(folder / "mended").encode(), rows

    def check(self, x):
        assert x not in self.rows or os.path.exists(self.path)

    def mend(self):
        open(self.path, "w").close()


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("threads", [None, 3])
@pytest.mark.parametrize("has_output", [False, True])
def test_the_rows_of_a_failed_job_stay_readable_when_it_goes_on(pool, tmp_path, has_output, threads):
    def fn(row):
        switch.check(row["x"])
        return {
            "y": row["x"] / 2 if row["x"] in (7, 18) else row["x"],
            "name": row["name"] + "!" * (row["x"] == 12),
        }

    switch, data = Switch(tmp_path, {0, 7, 8}), {**numbers(20), "name": list("abcdefghijklmnopqrst")}
    options = {"threads": threads, "output": tmp_path / "out" if has_output else None, "version": "1"}
    path = failed(pool.map, fn, data, **options)
    with pytest.raises(mapper.CorruptDataError, match="partial=True"):
        mapper.load(path)
    before, so_far = listing(path), mapper.load(path, partial=True)
    assert (listing(path), so_far.path, so_far.schema.field("y").type) == (before, None, pa.float64())
    switch.mend()
    result = pool.map(fn, data, **options)
    assert list(so_far) == [row for row in result if row["x"] not in switch.rows]
    assert list(mapper.load(path, partial=True)) == list(result)
    assert pool.map(lambda row: {"z": row["x"]}, so_far)["z"] == list(so_far["x"])


def test_filters_and_flat_maps_are_in_input_order_and_have_their_features(pool, tmp_path):
    switch = Switch(tmp_path, {4})
    data = mapper.load(
        {**numbers(9), "label": ["a", "b", "a"] * 3}, schema={"label": mapper.ClassLabel(["a", "b"])}
    )
    kept = mapper.load(
        failed(pool.filter, lambda row: switch.check(row["x"]) or row["x"] % 2 == 0, data, threads=4),
        partial=True,
    )
    assert (kept["x"], kept.features) == ([0, 2, 6, 8], data.features)
    path = failed(
        pool.flat_map, lambda row: switch.check(row["x"]) or [{"n": row["x"]}] * (row["x"] % 3), data
    )
    assert mapper.load(path, partial=True, columns="n")["n"] == [1, 2, 2, 5, 5, 7, 8, 8]


def test_a_job_with_no_finished_row_has_none(pool):
    so_far = mapper.load(failed(pool.map, lambda row: 1 // 0, numbers(3)), partial=True)
    assert (len(so_far), so_far.column_names) == (0, ["x"])


def test_an_output_is_read_without_its_input_and_lists_its_skipped_rows(pool, tmp_path):
    pq.write_table(pa.table(numbers(9)), source := tmp_path / "in.parquet")
    with pytest.raises(mapper.MapError):
        pool.map(
            lambda row: {"y": 1 // (row["x"] % 4)},
            source,
            output=tmp_path / "out",
            on_error="skip",
            max_errors=2,
        )
    source.unlink()
    shutil.move(tmp_path / "out", tmp_path / "moved")
    so_far = mapper.load(tmp_path / "moved", partial=True)
    assert ([one.row for one in so_far.failures], so_far["x"]) == ([0, 4, 8], [1, 2, 3, 5, 6, 7])


def test_cleaning_the_cache_removes_the_copies(pool, tmp_path):
    path = failed(pool.map, lambda row: {"y": 1 // row["x"]}, numbers(5), output=tmp_path / "out")
    assert len(mapper.load(path, partial=True)) == 4
    assert main(["cache", "clean"]) == 0
    assert (list((tmp_path / "cache/converted").iterdir()), len(mapper.load(path, partial=True))) == ([], 4)


JOB = """
import os, sys, time
import mapper
import mapper.coordinator.mapping

mapper.coordinator.mapping.KEEP_SECONDS = 0.03

def fn(row):
    time.sleep(0.01 * (1 + row["x"] % 3))
    while row["x"] == 5 and not os.access("go", os.F_OK):
        time.sleep(0.01)
    return {"y": row["x"] * 2}

pool = mapper.Pool(workers=1, progress=False)
pool.map(fn, {"x": list(range(600))}, threads=6, output=sys.argv[1] or None, version="1")
"""


@pytest.mark.parametrize("output", ["out", slow("")])
def test_another_process_reads_a_job_while_it_joins_its_pieces_and_publishes(scripts, tmp_path, output):
    job = scripts.start(scripts.write("job.py", JOB), output)
    [journal] = wait_until(lambda: list(tmp_path.glob("**/_mapper/job.json")))
    seen = []
    while job.poll() is None:
        seen.append(mapper.load(journal.parents[1], partial=True))
        if len(seen[-1]) > 400:
            (tmp_path / "go").touch()
    assert (job.returncode, len({len(one) for one in seen}) > 3) == (0, True)
    assert list(map(len, seen)) == sorted(map(len, seen))
    for one in {len(one): one for one in seen if len(one)}.values():
        assert (one["x"], one["y"]) == (sorted(set(one["x"])), [2 * x for x in one["x"]])


@pytest.mark.slow
def test_show_and_watch_follow_a_running_job(scripts, tmp_path, capsys):
    watchers = [scripts.start("-m", "mapper", "status", "out", "--watch", *more) for more in ([], ["--json"])]
    job = scripts.start(scripts.write("job.py", JOB), "out")
    while json.loads(watchers[1].stdout.readline())["done"] < 599:
        pass
    assert (main(["show", str(tmp_path / "out")]), main(["show", str(tmp_path / "out"), "--json"])) == (1, 1)
    text, _, as_json = capsys.readouterr().out.partition("{")
    assert ("599 rows, 2 columns" in text, "0, 2, 4" in text, "from 599 of 600 rows" in text) == (
        True,
        True,
        True,
    )
    assert [json.loads("{" + as_json)[key] for key in ("rows", "partial")] == [599, True]
    (tmp_path / "go").touch()
    assert json.loads(watchers[1].stdout.readlines()[-1])["state"] == "finished"
    stdout, stderr = watchers[0].communicate()
    assert ("fn: finished" in stdout, "/600 rows" in stderr) == (True, True)
    assert [one.wait() for one in (job, *watchers)] == [0, 0, 0]


@pytest.mark.slow
def test_watch_ends_when_the_job_is_killed(scripts):
    job = scripts.start(scripts.write("job.py", JOB), "out")
    watcher = scripts.start("-m", "mapper", "status", "out", "--watch", "--json")
    assert json.loads(watcher.stdout.readline())["state"] == "running"
    job.kill()
    assert (json.loads(watcher.stdout.readlines()[-1])["reason"], watcher.wait()) == (
        "its process was killed",
        1,
    )
