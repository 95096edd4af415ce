"""Going on from what a folder holds."""

import os
import pickle
import re
import shutil

import pyarrow as pa
import pytest
from helpers import listing, manifest_of, numbers, shards_of, slow, write_arrow

import mapper

DOUBLED = [2 * x for x in range(20)]


@pytest.fixture
def broken(tmp_path):
    """While this file exists, `double` fails at row 13."""
    (tmp_path / "broken").touch()
    return tmp_path / "broken"


@pytest.fixture
def double(calls, broken):
    def double(row):
        calls.add(row["x"])
        if row["x"] == 13 and broken.exists():
            raise KeyError("bad row")
        return {"y": 2 * row["x"]}

    return double


@pytest.fixture
def failed(make_pool, double, calls):
    def run(data=None, settings=(), **options):
        with pytest.raises(mapper.MapError) as caught:
            make_pool(**{"workers": 1, "shard_size": 5, **dict(settings)}).map(
                double, data or numbers(20), **options
            )
        calls.take()
        return caught.value

    return run


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.any_backend
def test_a_map_error_gives_the_row_the_traceback_and_the_path(failed, workers):
    error = failed(settings={"workers": workers})
    [failure] = error.failures
    assert (failure.row, failure.kind, failure.message) == (13, "exception", "KeyError: 'bad row'")
    assert 'raise KeyError("bad row")' in failure.traceback
    assert (type(error.__cause__), error.__cause__.args) == (KeyError, ("bad row",))
    assert re.search(f"row 13.*13 of 20 rows are kept in {error.path}", str(error), re.DOTALL)
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.path, copy.failures) == (str(error), error.path, error.failures)
    with pytest.raises(mapper.CorruptDataError, match="unfinished"):
        mapper.load(error.path)


@pytest.mark.parametrize(
    "settings", [{"workers": 3, "shard_size": 2}, {"workers": 0}, {"start_method": "spawn"}], ids=str
)
@pytest.mark.any_backend(slow_on_ray=True)
def test_the_same_call_runs_only_what_is_unfinished(failed, make_pool, double, broken, calls, settings):
    error = failed()
    broken.unlink()
    result = make_pool(**settings).map(double, numbers(20))
    assert (result["y"], result.path, sorted(calls.take())) == (DOUBLED, error.path, list(range(13, 20)))
    assert make_pool().map(double, numbers(20))["y"] == DOUBLED
    assert calls.take() == []


def test_a_batched_job_resumes_on_its_grid(make_pool, calls, broken):
    def fn(batch):
        calls.add(batch["x"])
        assert 7 not in batch["x"] or not broken.exists()

    with pytest.raises(mapper.MapError, match="batch that starts at row 6"):
        make_pool(workers=1).map(fn, numbers(11), batched=True, batch_size=3)
    broken.unlink()
    make_pool(shard_size=1).map(fn, numbers(11), batched=True, batch_size=3)
    assert sorted(calls.seen()) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [6, 7, 8], [9, 10]]


def test_cache_false_computes_everything_again(failed, pool, double, broken, calls):
    failed()
    broken.unlink()
    for _ in range(2):
        result = pool.map(double, numbers(20), cache=False)
        assert (result["y"], sorted(calls.take())) == (DOUBLED, list(range(20)))


@pytest.mark.parametrize("kind", ["memory", slow("file"), "result"])
def test_resume_finishes_a_job_from_its_folder_alone(
    failed, make_pool, broken, calls, scripts, tmp_path, kind
):
    data = {
        "memory": lambda: numbers(20),
        "file": lambda: write_arrow(tmp_path / "in.arrow", pa.table(numbers(20))),
        "result": lambda: make_pool(workers=0).map(lambda row: None, numbers(20)),
    }[kind]()
    moved = shutil.move(failed(data).path, tmp_path / "moved")
    broken.unlink()
    code = f"import mapper; print(list(mapper.Pool(workers=0).resume({str(moved)!r})['y']))"
    assert scripts.python("-c", code).stdout == f"{DOUBLED}\n"
    assert make_pool().resume(moved)["y"] == DOUBLED
    assert sorted(calls.take()) == list(range(13, 20))


def test_resume_refuses_a_changed_input_and_a_folder_with_no_job(failed, pool, tmp_path):
    error = failed(path := write_arrow(tmp_path / "in.arrow", pa.table(numbers(20))))
    write_arrow(path, pa.table(numbers(21)))
    with pytest.raises(mapper.InputError, match=r"in\.arrow has changed"):
        pool.resume(error.path)
    with pytest.raises(mapper.InputError, match="holds no job"):
        pool.resume(tmp_path)


@pytest.mark.any_backend(slow_on_ray=True)
def test_keep_runs_the_rest_with_a_fixed_function_which_becomes_the_jobs(failed, pool, double, calls):
    error = failed()
    assert f'output={str(error.path)!r}, if_changed="keep"' in str(error)
    fixed = lambda row: {"y": -1}  # noqa: E731
    with pytest.raises(mapper.OutputError, match="same input"):
        pool.map(fixed, numbers(21), output=error.path, if_changed="keep")
    expected = DOUBLED[:13] + [-1] * 7
    assert pool.map(fixed, numbers(20), output=error.path, if_changed="keep")["y"] == expected
    assert pool.map(fixed, numbers(20), output=error.path)["y"] == expected
    assert len({segment["fingerprint"] for segment in manifest_of(error.path)["segments"]}) == 2
    assert failed().path != error.path
    with pytest.raises(mapper.OutputError, match="no failed or unfinished rows"):
        pool.map(double, numbers(20), output=error.path, if_changed="keep")


@pytest.mark.filterwarnings("ignore:1 row failed")
def test_skipped_rows_run_again_unless_the_call_still_skips(make_pool, double, broken, calls, tmp_path):
    pool = make_pool(shard_size=5)
    skipping = pool.map(double, numbers(20), on_error="skip")
    assert len(pool.map(lambda row: None, skipping)) == 19
    broken.unlink()
    calls.take()
    assert pool.map(double, numbers(20), on_error="skip").failures == skipping.failures != []
    assert calls.take() == []
    whole = pool.map(double, numbers(20))
    assert (whole["y"], whole.failures, calls.take()) == (DOUBLED, [], [13])


SCALE = 2


def test_an_output_with_another_job_says_what_differs(pool, tmp_path, monkeypatch):
    def fn(row, *index, offset):
        return {"y": row["x"] * SCALE + offset}

    path = write_arrow(tmp_path / "in.arrow", pa.table(numbers(3)))
    call = {"output": tmp_path / "out", "fn_kwargs": {"offset": 0}}
    pool.map(fn, path, **call)
    before = listing(tmp_path / "out")

    def check(words, **changes):
        with pytest.raises(mapper.OutputError, match=words):
            pool.map(fn, path, **{**call, **changes})

    check("with_indices was False and is now True.*if_changed='restart'", with_indices=True)
    check(r"changed: fn_kwargs\['offset'\]", fn_kwargs={"offset": 1})
    check("schema= differs", schema={"y": pa.int8()})
    check("version was None and is now '2'", version="2")
    monkeypatch.setitem(globals(), "SCALE", 3)
    check("changed: SCALE")
    write_arrow(path, pa.table(numbers(4)))
    check("in.arrow has changed")
    assert listing(tmp_path / "out") == before


def test_a_restart_swaps_the_result_in_only_when_whole(failed, make_pool, double, broken, tmp_path):
    out = tmp_path / "out"
    old = make_pool(shard_size=5).map(lambda row: {"y": 0}, numbers(20), output=out)
    assert old[0]["y"] == 0
    failed(output=out, if_changed="restart")
    assert mapper.load(out)["y"] == [0] * 20
    broken.unlink()
    assert make_pool().map(double, numbers(20), output=out)["y"] == mapper.load(out)["y"] == DOUBLED
    assert old[1]["y"] == 0
    with pytest.raises(mapper.CorruptDataError, match="replaced"):
        old[19]


def flip_a_bit(path):
    """As a disk would: the size and the time of change stay."""
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize("output", [slow("out"), None])
def test_only_shards_found_damaged_or_missing_are_computed_again(
    make_pool, double, broken, calls, scripts, output
):
    broken.unlink()
    pool, output = make_pool(shard_size=4), output and scripts.folder / output
    folder = pool.map(double, numbers(20), output=output).path
    missing, short, flipped, *intact = shards_of(folder)
    missing.unlink()
    os.truncate(short, 10)
    flip_a_bit(flipped)
    assert "does not match its checksum" in scripts.python("-m", "mapper", "verify", folder, code=1).stdout
    calls.take()
    assert pool.map(double, numbers(20), output=output)["y"] == DOUBLED
    if output:
        assert (sorted(calls.take()), shards_of(folder)[3:]) == (list(range(12)), intact)
    else:  # The plain shards of a cached result are written again from its layers.
        assert (calls.take(), len(shards_of(folder))) == ([], 5)
    assert "all intact" in scripts.python("-m", "mapper", "verify", folder).stdout


def test_what_was_written_without_durable_is_verified_before_reuse(failed, pool, double, broken, calls):
    error = failed(settings={"durable": False})
    flip_a_bit(shards_of(error.path / "_mapper/shards")[1])
    broken.unlink()
    assert pool.map(double, numbers(20))["y"] == DOUBLED
    assert sorted(calls.take()) == [*range(5, 10), *range(13, 20)]


def test_a_damaged_or_torn_journal_line_costs_only_its_own_rows(failed, pool, double, broken, calls):
    journal = failed().path / "_mapper/journal"
    journal.write_bytes(journal.read_bytes().replace(b'"stop":5', b'"stop":6', 1)[:-9])
    broken.unlink()
    assert pool.map(double, numbers(20))["y"] == DOUBLED
    assert sorted(calls.take()) == [*range(5), *range(10, 20)]


def test_a_damaged_shard_is_not_given_a_new_checksum_when_types_widen(make_pool, tmp_path):
    staging = tmp_path / "out/_mapper/shards"

    def fn(row):
        from helpers import wait_until

        if row["x"] == 1:
            flip_a_bit(wait_until(lambda: shards_of(staging))[0])
        return {"y": [7, 0.5][row["x"]]}

    assert make_pool(workers=1, shard_size=1).map(fn, numbers(2), output=tmp_path / "out")[:] == {
        "x": [0, 1],
        "y": [7, 0.5],
    }
