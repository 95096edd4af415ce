"""A call that has returned is not made again, whatever stops the job and in whichever order calls return."""

import json
import os
import signal
import time

import pyarrow as pa
import pytest
from clients import by_asyncio, by_urllib, fetch, get
from helpers import manifest_of, numbers, shards_of, slow, wait_until

import mapper

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")

WAYS = {
    "async": (by_asyncio, {"concurrency": 16}),
    "threads": (by_urllib, {"threads": 16}),
    "plain": (by_urllib, {}),
}
OVERLAPPING = ["async", "threads"]


def run(pool, service, way, rows, **options):
    fn, own = WAYS[way]
    return pool.map(fn, numbers(rows), fn_kwargs={"url": service.url}, **{**own, **options})


def squares(rows, but=()):
    return [x * x for x in range(rows) if x not in but]


def failing(rows):
    return lambda x, attempt: (500, {}) if x in rows else None


@pytest.mark.any_backend(slow_on_ray=True)
def test_under_defer_2000_rows_take_2000_calls_and_the_failed_ones_20_more(pool, service):
    bad = range(50, 2000, 100)
    service.refusal, service.seconds = failing(bad), lambda x: x % 7 * 0.003
    with pytest.raises(mapper.MapError, match="at row 50") as caught:
        run(pool, service, "async", 2000, on_error="defer", concurrency=64)
    assert ([one.row for one in caught.value.failures], service.requests.total()) == (list(bad), 2000)
    assert isinstance(caught.value.__cause__, ConnectionError)
    service.refusal = failing(())
    result = run(pool, service, "async", 2000, on_error="defer", concurrency=64)
    assert (result["y"], service.requests.total()) == (squares(2000), 2020)
    assert len(shards_of(result.path)) == 1


@pytest.mark.slow
def test_of_2000_rows_only_the_20_skipped_are_tried_again(pool, service):
    bad = range(50, 2000, 100)
    service.refusal, service.seconds = failing(bad), lambda x: 0
    first = run(pool, service, "async", 2000, on_error="skip", reuse=False)
    assert first["y"] == squares(2000, but=bad)
    service.refusal = failing({150})
    assert run(pool, service, "async", 2000, on_error="skip", reuse=False).failures == first.failures
    again = run(pool, service, "async", 2000, on_error="skip", reuse=False, retry_failed=True)
    assert (again["y"], [one.row for one in again.failures]) == (squares(2000, but={150}), [150])
    assert service.requests.total() == 2020


def as_filter(row, url):
    return get(url, row["x"]) % 3 == 0


def as_flat_map(row, url):
    yield from [{"y": get(url, row["x"])}] * (row["x"] % 3)


def as_batch(batch, url):
    return {"y": [get(url, x) for x in batch["x"]]}


KINDS = {
    "map": ("map", by_urllib, {}, "y", squares(60)),
    "filter": ("filter", as_filter, {}, "x", list(range(0, 60, 3))),
    "flat_map": ("flat_map", as_flat_map, {}, "y", [x * x for x in range(60) for _ in range(x % 3)]),
    "batched": ("map", as_batch, {"batched": True, "batch_size": 8}, "y", squares(60)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("threads", "has_output"), [(None, True), (4, False), slow(None, False), slow(4, True)]
)
def test_every_kind_of_job_puts_retried_rows_in_their_places(
    make_pool, service, tmp_path, kind, threads, has_output
):
    method, fn, own, column, expected = KINDS[kind]
    options = {
        "on_error": "skip",
        "reuse": False,
        "threads": threads,
        "fn_kwargs": {"url": service.url},
        **own,
    }
    options["output"] = tmp_path / "out" if has_output else None
    call = getattr(make_pool(workers=0), method)
    service.seconds, service.refusal = lambda x: 0, failing(bad := {0, 14, 15, 31, 59})
    assert {one.row for one in call(fn, numbers(60), **options).failures} == bad
    for still_bad in ({14, 59}, set()):
        service.refusal = failing(still_bad)
        service.requests.clear()
        result = call(fn, numbers(60), retry_failed=True, **options)
        assert (set(service.requests), {one.row for one in result.failures}) == (bad, still_bad)
        bad = still_bad
    assert result[column] == expected
    assert list(mapper.load(shards_of(result.path))[column]) == expected


def test_the_halves_of_a_paid_batch_are_not_paid_for_again(pool, calls):
    def fn(batch):
        assert 5 not in batch["x"]
        calls.add(batch["x"])

    result = pool.map(fn, numbers(8), batched=True, batch_size=8, on_error="skip", rate_limit="1000/s")
    assert (result["x"], calls.seen()) == ([0, 1, 2, 3, 4, 6, 7], [[0, 1, 2, 3], [4], [6, 7]])


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("way", WAYS)
def test_under_raise_the_answers_before_and_after_the_failed_row_are_kept(pool, service, way):
    service.refusal, service.seconds = failing({30}), lambda x: 0.15 if x == 30 else 0.005
    with pytest.raises(mapper.MapError, match="at row 30"):
        run(pool, service, way, 150, reuse=False)
    assert max(service.paid) > 30
    service.refusal = failing(())
    assert run(pool, service, way, 150, reuse=False)["y"] == squares(150)
    assert set(service.paid.values()) == {1}


@pytest.mark.parametrize(("way", "workers"), [slow("async", 1), ("threads", 2), slow("threads", 0)])
def test_a_slow_row_holds_back_no_other_and_the_rest_can_be_read_meanwhile(
    make_pool, service, tmp_path, way, workers
):
    fn, options = WAYS[way]
    release, out = [], tmp_path / "out"
    service.seconds = lambda x: wait_until(lambda: release) and 0 if x == 3 else 0
    future = make_pool(workers=workers).submit(
        fn, numbers(600), fn_kwargs={"url": service.url}, output=out, **options
    )
    wait_until(lambda: len(service.answered) == 599)
    wait_until(lambda: len(mapper.load(out, partial=True)) == 599)
    so_far = mapper.load(out, partial=True)
    release.append(True)
    assert (future.result()["y"], so_far["y"]) == (squares(600), squares(600, but={3}))
    assert (len(shards_of(out)), set(service.requests.values())) == (1, {1})


def test_an_idle_worker_takes_the_rows_that_wait_behind_a_slow_one(pool, service):
    service.seconds = lambda x: wait_until(lambda: len(service.answered) == 39) and 0 if x == 0 else 0
    assert run(pool, service, "threads", 40, threads=2)["y"] == squares(40)


@pytest.mark.parametrize("workers", [slow(0), 1])
@pytest.mark.parametrize("way", [slow("plain"), "async"])
def test_ctrl_c_during_a_call_that_hangs_loses_none_that_has_returned(scripts, service, way, workers):
    service.seconds = lambda x: 60 if x == 20 and service.requests[x] == 1 else 0
    path = scripts.write("job.py", JOB)
    job = scripts.start(
        path, service.url, way, workers, 30, env={"PYTHONPATH": os.path.dirname(__file__) + "/.."}
    )
    wait_until(lambda: service.requests[20] and len(service.answered) >= (20 if way == "plain" else 29))
    job.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in job.communicate(timeout=30)[1]
    scripts.python(path, service.url, way, workers, 30, env={"PYTHONPATH": os.path.dirname(__file__) + "/.."})
    assert (mapper.load(scripts.folder / "out")["y"], set(service.paid.values())) == (squares(30), {1})


JOB = """
import sys
import mapper
from clients import by_asyncio, by_urllib

url, way, workers, rows = sys.argv[1:]
options = {"async": {"concurrency": 8}, "threads": {"threads": 8}, "plain": {}}[way]
with mapper.Pool(workers=int(workers), progress=False) as pool:
    fn = by_asyncio if way == "async" else by_urllib
    pool.map(fn, {"x": list(range(int(rows)))}, fn_kwargs={"url": url}, output="out", reuse=False, **options)
"""


@pytest.mark.parametrize("way", [slow("plain"), "async", slow("threads")])
def test_a_kill_loses_only_the_answers_of_the_last_two_seconds(scripts, service, way):
    service.seconds = lambda x: 0.05
    path, tests = scripts.write("job.py", JOB), {"PYTHONPATH": os.path.dirname(__file__) + "/.."}
    job = scripts.start(path, service.url, way, 2, 900, env=tests)
    wait_until(lambda: service.answered and time.monotonic() > service.answered[0][1] + 3.5)
    job.kill()
    killed_at = time.monotonic()
    job.wait()
    old = {x for x, at in list(service.answered) if at < killed_at - 2}
    kept = list(mapper.load(scripts.folder / "out", partial=True)["x"])
    assert (len(old) > 20, old <= set(kept), kept) == (True, True, sorted(kept))
    service.seconds = lambda x: 0
    scripts.python(path, service.url, way, 2, 900, env=tests)
    assert mapper.load(scripts.folder / "out")["y"] == squares(900)
    assert {service.requests[x] for x in kept} == {1}


def test_a_timeout_that_kills_the_worker_loses_no_answer(make_pool, service):
    service.seconds = lambda x: 60 if x == 10 else 0
    result = run(make_pool(workers=1), service, "plain", 15, timeout=1, on_error="skip")
    assert (result["y"], set(service.requests.values())) == (squares(15, but={10}), {1})


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("die", [lambda: os.kill(os.getpid(), signal.SIGSEGV), slow(lambda: os._exit(3))])
def test_a_crash_among_threads_ends_with_the_row_that_caused_it(pool, die):
    def fn(row):
        time.sleep(0.01)
        if row["x"] == 37:
            die()
        return {"y": row["x"] ** 2}

    with pytest.raises(mapper.MapError, match="at row 37") as caught:
        pool.map(fn, numbers(100), threads=8)
    assert [(one.row, one.kind) for one in caught.value.failures] == [(37, "crash")]
    result = pool.map(fn, numbers(100), threads=8, on_error="skip")
    assert (result["y"], [one.row for one in result.failures]) == (squares(100, but={37}), [37])


@pytest.mark.parametrize(("threads", "workers"), [(8, 1), slow(1, 1), slow(2, 0)])
def test_a_thread_that_hangs_times_out_alone(make_pool, service, threads, workers):
    service.seconds = lambda x: 60 if x == 4 else 0.01
    options = {"threads": threads, "timeout": 0.7, "retries": 1, "on_error": "skip"}
    result = run(make_pool(workers=workers), service, "threads", 30, **options)
    assert [(one.row, one.kind) for one in result.failures] == [(4, "timeout")]
    assert (result["y"], service.requests[4], set(service.paid.values())) == (squares(30, but={4}), 2, {1})


@pytest.mark.slow
@pytest.mark.parametrize("is_async", [False, True])
def test_a_call_that_blocks_the_whole_worker_still_times_out(make_pool, is_async):
    def fn(row):
        import re

        if row["x"] == 2:
            re.match("(a*)*b", "a" * 80)

    async def in_loop(row):
        fn(row)

    options = {"concurrency": 4} if is_async else {"threads": 4}
    result = make_pool(workers=1).map(
        in_loop if is_async else fn, numbers(6), timeout=0.5, on_error="skip", **options
    )
    assert (result["x"], [(one.row, one.kind) for one in result.failures]) == (
        [0, 1, 3, 4, 5],
        [(2, "timeout")],
    )


def test_threads_are_shared_out_to_the_last_one(pool, service):
    service.holds_until_in_flight = 5
    run(pool, service, "threads", 40, threads=5)
    assert service.most_in_flight == 5


def test_results_are_copied_as_they_return(pool):
    buffer = [0]

    async def by_row(row):
        buffer[0] = row["x"]
        return {"y": buffer}

    async def by_batch(batch):
        buffer[:] = batch["x"]
        return {"y": buffer}

    with pytest.warns(UserWarning, match="changes 'buffer'"):
        assert pool.map(by_row, numbers(9))["y"] == [[x] for x in range(9)]
    with pytest.warns(UserWarning, match="changes 'buffer'"):
        assert pool.map(by_batch, numbers(9), batched=True, batch_size=2)["y"] == list(range(9))


def test_answers_whose_types_conflict_are_kept_for_when_that_is_settled(make_pool, service):
    async def fn(row, url):
        value = await fetch(url, row["x"])
        return {"y": 2**53 + 1 if row["x"] == 5 else value + 0.5 * (row["x"] == 6)}

    pool, options = make_pool(workers=1), {"fn_kwargs": {"url": service.url}}
    with pytest.raises(mapper.SchemaError):
        pool.map(fn, numbers(12), **options)
    assert len(pool.map(fn, numbers(12), schema={"y": pa.decimal128(20, 1)}, **options)) == 12
    assert sum(count - 1 for count in service.paid.values()) <= 1


def test_a_file_counts_for_a_row_that_read_it_long_before_it_returned(make_pool, tmp_path):
    def fn(row):
        text = (tmp_path / f"{row['x']}.txt").read_text() if row["x"] == 0 else ""
        time.sleep(2.2 if text == "old" else 0.1)
        return {"text": text}

    pool, file = make_pool(workers=1, shard_size=2), tmp_path / "0.txt"
    file.write_text("old")
    assert pool.map(fn, numbers(16), threads=2)[0]["text"] == "old"
    file.write_text("newer")
    assert pool.map(fn, numbers(16), threads=2)[0]["text"] == "newer"


@pytest.mark.parametrize("has_output", [False, True])
def test_joined_answers_serve_the_next_job(pool, service, tmp_path, has_output):
    service.seconds = lambda x: 1.2 if x % 40 == 7 else 0.002
    output = tmp_path / "out" if has_output else None
    options = {"fn_kwargs": {"url": service.url}, "threads": 8}
    pool.flat_map(as_flat_map, numbers(80), output=output, **options)
    service.seconds = lambda x: 0
    shuffled = mapper.load(numbers(100)).shuffle(0)
    result = pool.flat_map(as_flat_map, shuffled, **options)
    assert result["y"] == [x * x for x in shuffled["x"] for _ in range(x % 3)]
    assert (set(service.requests.values()), result.history[-1].rows_reused) == ({1}, 80)


def test_shard_size_holds_for_calls_that_overlap(make_pool, service):
    result = run(make_pool(shard_size=25), service, "async", 110)
    assert [len(mapper.load(path)) for path in shards_of(result.path)] == [25, 25, 25, 25, 10]


@pytest.mark.slow
def test_a_long_job_keeps_its_pieces_and_its_journal_few(make_pool, service, tmp_path, monkeypatch):
    monkeypatch.setattr("mapper.coordinator.mapping.KEEP_SECONDS", 0.02)
    monkeypatch.setattr("mapper.results.journal.MAX_DEAD_LINES", 20)
    service.seconds, service.refusal = lambda x: 0.01 + x % 5 * 0.01, failing({1499})
    with pytest.raises(mapper.MapError):
        run(make_pool(workers=1, durable=False), service, "async", 1500, output=(out := tmp_path / "out"))
    lines = (out / "_mapper/journal").read_text().splitlines()
    assert json.loads(lines[-1].partition(" ")[2])["seconds"] > 2.5  # Time for over a hundred pieces.
    assert (len(lines) < 70, len(list((out / "_mapper/shards").iterdir())) < 40) == (True, True)
    service.refusal = failing(())
    assert run(make_pool(), service, "async", 1500, output=out)["y"] == squares(1500)
    assert (set(service.paid.values()), len(manifest_of(out)["segments"])) == ({1}, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *(
            ({"rate_limit": one}, '"100/s"')
            for one in ("100", "0/s", "-1/s", "5/day", "nan/s", "/s", "", 100)
        ),
        ({"threads": 0}, "threads"),
        ({"threads": True}, "threads"),
        ({"threads": 2, "seed": 0}, "seed"),
        ({"retry_failed": "yes"}, "retry_failed"),
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_before_any_call(pool, calls, options, words):
    with pytest.raises(ValueError, match=words):
        pool.map(calls.add, numbers(1), **options)
    assert calls.seen() == []


def test_threads_are_refused_for_an_async_def(pool):
    with pytest.raises(ValueError, match="concurrency="):
        pool.map(by_asyncio, numbers(1), threads=2, fn_kwargs={"url": ""})
