"""Every way that a row, a worker or the disk can fail."""

import ctypes
import errno
import os
import resource
import signal
import sys
import threading
import time

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers, shards_of, slow, write_arrow

import mapper

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


def spin():
    while True:
        pass


def hoard():
    kept = []
    for _ in range(40):
        kept.append(np.ones(50 * 10**6, np.uint8))
        time.sleep(0.02)


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


FAULTS = {
    "raise": (lambda: 1 // 0, "exception", "ZeroDivisionError"),
    "sys.exit": (lambda: sys.exit(3), "exception", "SystemExit: 3"),
    "os._exit": (lambda: os._exit(0), "crash", "exited with code 0"),
    "segfault": (segfault, "crash", "SIGSEGV"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "crash", "SIGKILL"),
    "hang": (spin, "timeout", "timeout=2 s"),
    "hoard": (hoard, "memory", "memory_limit (400 MB)"),
    "MemoryError": (lambda: bytearray(2**60), "memory", "MemoryError"),
}


@pytest.mark.parametrize(("fault", "kind", "words"), FAULTS.values(), ids=FAULTS)
@pytest.mark.any_backend(slow_on_ray=FAULTS.keys() - {"kill"})
def test_every_fault_has_its_row_its_kind_and_a_message(make_pool, fault, kind, words):
    def fn(row):
        return fault() if row["x"] == 5 else {"y": row["x"]}

    # Where fresh pages come slowly, a short timeout would stop `hoard` before the memory limit does.
    pool, timeout = make_pool(memory_limit="400MB"), 2 if fault is spin else 120
    with pytest.raises(mapper.MapError, match="at row 5") as caught:
        pool.map(fn, numbers(40), timeout=timeout)
    result = pool.map(fn, numbers(40), timeout=timeout, on_error="skip")
    assert result["y"] == [x for x in range(40) if x != 5]
    for [failure] in (caught.value.failures, result.failures, mapper.load(result.path).failures):
        assert (failure.row, failure.kind, words in failure.message) == (5, kind, True)
    if fault in (segfault, spin):
        assert f"in {fault.__name__}" in failure.traceback


@pytest.mark.any_backend(slow_on_ray=True)
def test_a_worker_that_dies_once_costs_nothing(pool, tmp_path):
    def fn(row):
        if row["x"] == 2 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return {"blob": bytes(2**20)}

    result = pool.map(fn, numbers(20))
    assert result["x"] == list(range(20))
    assert sorted(result.path.iterdir()) == [*shards_of(result.path), result.path / "_manifest.json"]


def test_a_dead_workers_row_is_tried_twice_more_at_most(pool, calls):
    with pytest.raises(mapper.MapError, match="SIGKILL"):
        pool.map(lambda row: (calls.add(0), os.kill(os.getpid(), signal.SIGKILL)), numbers(1), retries=5)
    assert len(calls.seen()) == 3


def test_a_job_outlives_its_template(pool, tmp_path):
    def fn(row):
        if row["x"] == 10 and not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(60)

    assert pool.map(fn, numbers(20))["x"] == list(range(20))


@pytest.mark.any_backend(slow_on_ray=True)
def test_skip_leaves_rows_out_and_warns_once(pool):
    with pytest.warns(UserWarning, match="1 row failed") as warned:
        result = pool.map(lambda row: {"y": 10 // row["x"]}, {"x": [5, 0, 2]}, on_error="skip")
    assert (result[:], [warning.filename for warning in warned]) == ({"x": [5, 2], "y": [2, 5]}, [__file__])


def test_thousands_of_skipped_rows_do_not_each_start_a_process(pool):
    result = pool.map(
        lambda row: {"pid": os.getpid() // (row["x"] % 2)}, numbers(6000), on_error="skip", max_errors=None
    )
    assert [failure.row for failure in result.failures] == list(range(0, 6000, 2))
    assert len(set(result["pid"])) < 50


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("method", ["map", "filter", "flat_map"])
def test_rows_between_skipped_ones_keep_their_own_values(make_pool, tmp_path, method):
    fates = np.random.default_rng(0).choice(["ok", "raises", "unstorable"], 900, p=[0.7, 0.25, 0.05]).tolist()
    rows = [{"x": x, "fate": fate, "name": f"n{x}", "bulk": f"{x:02000}"} for x, fate in enumerate(fates)]

    def fn(row):
        if row["fate"] == "raises" or (row["fate"] == "unstorable" and method == "filter"):
            raise ValueError(row["x"])
        new = {"name": row["name"] if row["x"] % 3 else "new", "y": row["x"] if row["fate"] == "ok" else {1}}
        if row["x"] > 800:  # By now the worker has stopped reading this column.
            new["name"] = row["bulk"][-4:]
        return {"map": new, "filter": new["name"] != "new", "flat_map": [new] * (row["x"] % 3)}[method]

    expected, failed = [], []
    for row in rows:
        if row["fate"] == "raises" or (row["fate"] != "ok" and (method != "flat_map" or row["x"] % 3)):
            failed.append(row["x"])
        else:
            got = fn(row)
            expected += got if method == "flat_map" else [row | got] if method == "map" else [row] * got
    source = write_arrow(tmp_path / "in.arrow", pa.Table.from_pylist(rows))
    for output in (None, tmp_path / "out"):
        pool = make_pool(workers=0, shard_size=300)
        result = getattr(pool, method)(fn, source, on_error="skip", output=output, cache=False)
        assert (list(result), [one.row for one in result.failures]) == (expected, failed)


def test_no_skipped_row_is_forgotten_or_counted_twice_when_a_conflict_stops_the_job(make_pool, tmp_path):
    def fn(row):
        if row["x"] % 4 == 1:
            raise ValueError
        return {"y": {1} if row["x"] == 7 else "text" if row["x"] == 11 else row["x"]}

    pool = make_pool(workers=0, shard_size=100)
    options = {"on_error": "skip", "output": tmp_path / "out", "version": "1"}
    with pytest.raises(mapper.SchemaError):
        pool.map(fn, numbers(16), **options)
    result = pool.map(lambda row: {"y": -1}, numbers(16), **options)
    assert [one.row for one in result.failures] == [1, 5, 7]
    assert list(result["y"]) == [0, 2, 3, 4, 6] + [-1] * 8


def test_defer_finishes_all_other_rows_then_raises(make_pool, calls, tmp_path):
    def fn(row):
        calls.add(row["x"])
        return {"y": 1 // (row["x"] % 7 or (tmp_path / "fixed").exists())}

    pool = make_pool(shard_size=5)
    with pytest.raises(mapper.MapError, match="3 failures") as caught:
        pool.map(fn, numbers(20), on_error="defer")
    assert ([failure.row for failure in caught.value.failures], sorted(calls.take())) == (
        [0, 7, 14],
        list(range(20)),
    )
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    (tmp_path / "fixed").touch()
    assert (len(pool.map(fn, numbers(20))), sorted(calls.take())) == (20, [0, 7, 14])


@pytest.mark.parametrize("on_error", ["skip", "defer"])
def test_max_errors_stops_a_job_that_is_failing_throughout(pool, calls, on_error):
    with pytest.raises(mapper.MapError, match="more than max_errors=5") as caught:
        pool.map(lambda row: (calls.add(0), 1 // 0), numbers(10_000), on_error=on_error, max_errors=5)
    assert len(calls.seen()) < 30
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_max_errors_allows_exactly_that_many_also_over_a_resume(make_pool):
    fn = lambda row: {"y": 1 // (row["x"] % 2)}  # noqa: E731
    for _ in range(2):
        with pytest.raises(mapper.MapError):
            make_pool().map(fn, numbers(6), on_error="skip", max_errors=2)
    assert len(make_pool().map(fn, numbers(6), on_error="skip", max_errors=3)) == 3
    with pytest.raises(mapper.MapError):
        make_pool().map(fn, numbers(6), on_error="skip", max_errors=2)


@pytest.mark.parametrize("batched", [False, slow(True)])
@pytest.mark.parametrize(
    ("fault", "timeout"), [(lambda: 1 // 0, 120), slow(lambda: time.sleep(60), 1)], ids=["raise", "hang"]
)
@pytest.mark.any_backend(slow_on_ray=True)
def test_retries_give_a_fresh_row_each_time(pool, calls, batched, fault, timeout):
    def fn(row):
        row["items"].append(row["items"][0])
        calls.add(len(row["items"]))
        if len(calls.seen()) < 3:
            fault()
        return {"items": row["items"][:1]}

    options = {"batched": batched, "timeout": timeout, "cache": False}
    with pytest.raises(mapper.MapError):
        pool.map(fn, {"items": [[1]]}, retries=1, **options)
    assert calls.take() == [2, 2]
    assert pool.map(fn, {"items": [[1]]}, retries=2, **options)["items"] == [[1]]


@pytest.mark.slow
def test_the_timeout_is_for_one_call_not_for_a_shard(make_pool):
    assert len(make_pool(shard_size=30).map(lambda row: time.sleep(0.1), numbers(30), timeout=1.5)) == 30


@pytest.mark.parametrize(
    "fault", [lambda: 1 // 0, lambda: os._exit(1), lambda: {1, 2}], ids=["raise", "crash", "unstorable"]
)
def test_a_failed_batch_is_halved_and_its_good_rows_run_as_one(pool, fault):
    def fn(batch, rows):
        return {"v": [fault() if x in (2, 7) else None for x in batch["x"]], "with": [rows] * len(rows)}

    result = pool.map(fn, numbers(12), batched=True, batch_size=8, with_indices=True, on_error="skip")
    assert [failure.row for failure in result.failures] == [2, 7]
    assert result["with"] == [[0, 1, 3, 4, 5, 6]] * 6 + [[8, 9, 10, 11]] * 4


def test_a_value_that_cannot_be_stored_fails_its_row_but_a_conflict_is_never_skipped(pool):
    result = pool.map(
        lambda row: {"v": [1, {1}, 1.5, 4][row["x"]]}, numbers(4), on_error="skip", schema={"v": pa.int8()}
    )
    assert (result["v"], [failure.row for failure in result.failures]) == ([1, 4], [1, 2])
    with pytest.raises(mapper.SchemaError):
        pool.map(lambda row: {"v": row["x"] or "a"}, numbers(4), on_error="skip")


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


def raise_holding_a_lock():
    raise ValueError("locked", threading.Lock())


def raise_a_local_class():
    raise type("Local", (Exception,), {})("from nowhere")


def raise_picky():
    raise Picky(429, "slow down")


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        (raise_picky, Picky, "429: slow down"),
        (raise_holding_a_lock, ValueError, "locked"),
        (raise_a_local_class, Exception, "from nowhere"),
    ],
)
@pytest.mark.any_backend(slow_on_ray=True)
def test_an_exception_that_does_not_pickle_still_arrives(pool, fault, kind, words):
    with pytest.raises(mapper.MapError, match=words) as caught:
        pool.map(lambda row: fault(), numbers(1))
    cause = caught.value.__cause__
    assert (isinstance(cause, kind), words in str(cause), fault.__name__ in str(cause.__cause__)) == (
        True,
        True,
        True,
    )
    assert kind is not Picky or cause.code == 429


class FailsToLoad:
    def __init__(self, fault):
        self.fault = fault

    def __reduce__(self):
        return self.fault, ()

    def __call__(self, row):
        pass


@pytest.mark.parametrize(("fault", "words"), [(raise_picky, "slow down"), (segfault, "SIGSEGV")])
@pytest.mark.any_backend(slow_on_ray=True)
def test_a_worker_that_dies_while_starting_blames_no_row(pool, fault, words):
    with pytest.raises(mapper.MapError, match=f"could not start.*{words}") as caught:
        pool.map(FailsToLoad(fault), numbers(1000), on_error="skip")
    assert caught.value.failures == []


LEAK = []


@pytest.mark.parametrize("shard_size", [slow("auto"), 1000])
@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.filterwarnings("ignore:the function changes 'LEAK'")
def test_a_leaking_function_finishes_and_no_row_runs_twice(make_pool, calls, shard_size):
    def fn(row):
        calls.add(row["x"])
        LEAK.append(np.ones(5 * 10**6, np.uint8))
        time.sleep(0.01)
        return {"pid": os.getpid()}

    result = make_pool(memory_limit="300MB", shard_size=shard_size).map(fn, numbers(200))
    assert (sorted(calls.seen()), len(set(result["pid"])) > 3) == (list(range(200)), True)


@pytest.mark.slow
def test_memory_of_a_process_that_the_function_starts_counts(make_pool):
    def fn(row):
        import subprocess

        subprocess.run([sys.executable, "-c", "import time; x = b'1' * 500_000_000; time.sleep(30)"])

    with pytest.raises(mapper.MapError, match="memory_limit"):
        make_pool(memory_limit="300MB").map(fn, numbers(1))


def break_closing(error, marker=None):
    """Makes this worker's shard fail as it is closed: always, or until the marker exists."""
    from mapper.results import writer

    def close(self):
        if marker is not None:
            marker.touch()
        raise error

    if marker is None or not marker.exists():
        writer._ShardFile.close = close


def test_a_range_runs_again_after_a_passing_storage_error(pool, tmp_path):
    assert pool.map(lambda row: {"y": break_closing(InterruptedError(), tmp_path / "failed")}, numbers(8))[
        "x"
    ] == list(range(8))


def test_a_lasting_storage_error_is_never_skipped_and_the_first_is_shown(make_pool, calls):
    def fn(row):
        calls.add(0)
        return {"y": break_closing(InterruptedError(f"try {len(calls.seen())}"))}

    with pytest.raises(mapper.OutputError, match="InterruptedError: try 1") as caught:
        make_pool(workers=1).map(fn, numbers(1), on_error="skip")
    assert isinstance(caught.value.__cause__, InterruptedError)


def test_a_range_runs_again_if_its_sync_fails(make_pool, monkeypatch, calls):
    errors, fsync = [OSError(errno.EIO, "I/O error")], os.fsync

    def failing_fsync(fd):
        if errors and ".arrow." in os.readlink(f"/proc/self/fd/{fd}"):
            raise errors.pop()
        fsync(fd)

    monkeypatch.setattr(os, "fsync", failing_fsync)
    assert make_pool(shard_size=3).map(lambda row: {"y": calls.add(row["x"])}, numbers(3))["x"] == [0, 1, 2]
    assert calls.seen() == [0, 1, 2] * 2


@pytest.mark.parametrize(
    "change",
    [lambda path: os.utime(path, (0, 0)), os.unlink, lambda path: os.truncate(path, 0)],
    ids=["changed", "removed", "cut short"],
)
def test_an_input_that_changes_during_the_job_is_an_error_and_nothing_is_lost(
    make_pool, tmp_path, calls, change
):
    path = write_arrow(tmp_path / "in.arrow", pa.table(numbers(20_000)))
    content, stat = path.read_bytes(), path.stat()

    def fn(batch):
        calls.add(batch["x"][0])
        if calls.seen() == [0, 5000, 10_000]:
            change(path)

    options = {"batched": True, "batch_size": 5000, "on_error": "skip"}
    with pytest.raises(mapper.InputError, match=r"in\.arrow"):
        make_pool(workers=1, shard_size=1).map(fn, path, **options)
    path.write_bytes(content)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert make_pool(workers=1).map(fn, path, **options)["x"] == list(range(20_000))
    assert calls.seen() == [0, 5000, 10_000, 10_000, 15_000]
