"""`rate_limit`, `Retry` and `Retry-After`. Only bounds that no slowness of the machine can break are timed."""

import bisect
import email.message
import email.utils
import math
import random
import time
import urllib.error
from types import SimpleNamespace

import clients
import pytest
from helpers import numbers, slow

import mapper
from mapper.compute import gate
from mapper.compute.retry_after import wait_asked_by
from mapper.plan.pacer import Pacer

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


def most_within(seconds, times):
    times = sorted(times)
    return max(bisect.bisect_left(times, start + seconds) - index for index, start in enumerate(times))


@pytest.mark.parametrize("seed", range(5))
def test_workers_on_other_clocks_share_the_rate_evenly_and_use_nearly_all_of_it(seed, monkeypatch):
    """Simulated, a millisecond at a time. One worker stalls now and then, and one has a single lane."""
    chance, pacer, clock, in_transit, starts = random.Random(seed), Pacer("200/s"), [0.0], [], []
    monkeypatch.setattr(gate, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    offsets = [0, chance.uniform(-1e4, 1e4), chance.uniform(-1e4, 1e4)]

    def asking(number):
        return lambda ask: in_transit.append((now + chance.uniform(0, 0.003), number, ask))

    now, stalled_until = 1e5, 0.0
    gates = [gate.Gate(True, -math.inf, asking(number)) for number in range(3)]
    for tick in range(20_000):
        now = 1e5 + tick / 1000
        for at, number, note in [one for one in in_transit if one[0] <= now]:
            in_transit.remove((at, number, note))
            clock[0] = now + offsets[number]
            if isinstance(note, gate.Ask):
                in_transit.append((now + chance.uniform(0, 0.003), number, pacer.deal(note, now)))
            else:
                gates[number].hear(note)
        stalled_until = now + 0.08 if chance.random() < 0.0002 else stalled_until
        for number, waiting in enumerate([20, 20, 1]):
            clock[0] = now + offsets[number]
            while (number or now > stalled_until) and not gates[number].delay(waiting):
                starts.append(now)
    assert (most_within(1, starts) <= 200, most_within(0.1, starts) <= 24) == (True, True)
    assert len(starts) > 0.95 * 200 * 20


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("way", ["plain", slow("threads"), "async"])
def test_the_rate_holds_across_workers_and_counts_retries(pool, calls, way):
    def fn(row):
        calls.add([row["x"], time.monotonic()])
        if row["x"] % 2 and [x for x, _ in calls.seen()].count(row["x"]) == 1:
            raise ConnectionError

    async def in_loop(row):
        fn(row)

    options = {"threads": 8} if way == "threads" else {}
    pool.map(in_loop if way == "async" else fn, numbers(30), rate_limit="1800/min", retries=1, **options)
    times = sorted(at for _, at in calls.seen())
    # A busy machine can only delay a call, and so shorten the whole by the first one's delay.
    assert (len(times), times[-1] - times[0] > 44 / 30 - 0.3, most_within(0.5, times) <= 22) == (
        45,
        True,
        True,
    )


def test_the_rate_holds_from_one_split_to_the_next(make_pool, calls):
    splits = {name: mapper.load({"x": [name]}) for name in ("train", "test")}
    make_pool(workers=0).map(lambda row: calls.add(time.monotonic()), splits, rate_limit="1/s", reuse=False)
    first, second = calls.seen()
    assert second - first > 0.7


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize(("way", "workers"), [slow("plain", 2), ("async", 2), ("threads", 0)])
def test_retry_holds_back_the_whole_job_and_uses_up_no_retries(make_pool, calls, way, workers):
    def fn(row):
        calls.add([row["x"], now := time.monotonic()])
        if row["x"] == 8 and [x for x, _ in calls.seen()].count(8) <= 2:
            calls.add(["held", now])
            raise mapper.Retry(after=0.9)
        time.sleep(0.02 * (way != "async"))

    async def in_loop(row):
        import asyncio

        await asyncio.sleep(0.02)
        fn(row)

    options = {"threads": 4} if way == "threads" else {"concurrency": 4}
    result = make_pool(workers=workers).map(
        in_loop if way == "async" else fn, numbers(70), on_error="skip", **options
    )
    holds, times = (
        [at for x, at in calls.seen() if x == "held"],
        [at for x, at in calls.seen() if x != "held"],
    )
    assert (len(result), len(holds), len(times)) == (70, 2, 72)
    assert [at for at in times for held in holds if held + 0.6 < at < held + 0.9] == []


def test_a_row_that_would_wait_over_ten_minutes_fails(pool):
    def fn(row):
        raise mapper.Retry(after=601)

    with pytest.raises(mapper.MapError, match=r"Retry: after 601 s.*none may wait over 10m00s"):
        pool.map(fn, numbers(1), retries=3)


def test_a_row_that_keeps_asking_fails_in_the_end(make_pool, calls, monkeypatch):
    def fn(row):
        calls.add(row["x"])
        raise mapper.Retry(after=0)

    monkeypatch.setattr("mapper.compute.retrying.MAX_WAIT_SECONDS", 0.35)
    [failure] = make_pool(workers=0).map(fn, numbers(1), on_error="skip").failures
    assert ("has waited" in failure.message, 2 <= len(calls.seen()) <= 5) == (True, True)


@pytest.mark.parametrize("after", [-1, math.nan, None, "soon"])
def test_retry_takes_only_a_number_of_seconds(after):
    with pytest.raises(ValueError, match="number of seconds"):
        mapper.Retry(after=after)


def test_a_job_that_is_waiting_stops_at_once_and_blames_no_row(pool, calls):
    def fn(row):
        calls.add(row["x"])
        if row["x"] == 1:
            raise mapper.Retry(after=300)

    future = pool.submit(fn, numbers(2), threads=1, output=(out := calls.path + ".out"))
    while len(calls.seen()) < 2:
        time.sleep(0.01)
    future.cancel()
    pool.close()
    so_far = mapper.load(out, partial=True)
    assert (so_far["x"], so_far.failures) == ([0], [])


CLIENTS = [
    ("by_urllib", {}),
    slow("by_requests", {"threads": 4}),
    slow("ByHttpx", {"threads": 4}),
    slow("ByAsyncHttpx", {}),
    slow("by_aiohttp", {}),
    slow("ByOpenai", {}),
]


@pytest.mark.parametrize(("client", "options"), CLIENTS)
def test_retry_after_is_obeyed_from_every_client(make_pool, service, client, options):
    asked_at = {}

    def refusal(x, attempt):
        asked_at.setdefault(x, []).append(time.monotonic())
        date = email.utils.formatdate(math.floor(time.time()) + 2, usegmt=True)
        if attempt <= 2 and x == 3:
            return (429, {"Retry-After": "0.3"}) if attempt == 1 else (503, {"retry-after": date})
        return (500, {"Retry-After": "200"}) if x == 5 else None

    service.refusal, service.seconds, fn = refusal, lambda x: 0, getattr(clients, client)
    options = {"fn_kwargs": {"url": service.url}, "on_error": "skip", "retries": 1, **options}
    result = (pool := make_pool(workers=1)).map(fn, numbers(8), **options)
    assert (result["y"], [one.row for one in result.failures]) == ([0, 1, 4, 9, 16, 36, 49], [5])
    first, second, third = asked_at[3]
    assert (second - first >= 0.3, third - second >= 1, len(asked_at[5])) == (True, True, 2)
    # No library's own use of chance may keep its answers from the next job.
    pool.map(fn, {"x": [7, 6, 3]}, **options)
    assert set(service.paid.values()) == {1}


def test_without_retries_or_a_rate_a_429_is_a_failure_and_the_error_says_what_to_pass(pool, service):
    service.refusal = lambda x, attempt: (429, {"Retry-After": "0"}) if attempt == 1 else None
    with pytest.raises(mapper.MapError, match="rate_limit="):
        pool.map(clients.by_urllib, numbers(1), fn_kwargs={"url": service.url})
    assert (
        len(pool.map(clients.by_urllib, numbers(3), fn_kwargs={"url": service.url}, rate_limit="100/s")) == 3
    )


def test_a_service_that_limits_its_rate_is_paid_once_a_row(pool, service):
    service.limit = 60
    result = pool.map(clients.by_urllib, numbers(150), fn_kwargs={"url": service.url}, threads=16, retries=1)
    assert (len(result), set(service.paid.values()), 0 < service.limited < 100) == (150, {1}, True)


def http_error(status, **headers):
    message = email.message.Message()
    for name, value in headers.items():
        message[name.replace("_", "-")] = value
    return urllib.error.HTTPError("", status, "", message, None)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry_After": " 120 "}, 120),
        ({"Retry_After": "Sun, 06 Nov 1994 08:49:37 GMT", "Date": "Sun, 06 Nov 1994 08:49:30 GMT"}, 7),
        ({"Retry_After": "Sunday, 06-Nov-94 08:49:37 GMT", "Date": "Sun Nov  6 08:49:30 1994"}, 7),
        ({"Retry_After": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        *(({"Retry_After": text}, None) for text in ("", "-1", "soon", "nan", "inf")),
        ({}, None),
    ],
    ids=str,
)
def test_the_header_in_each_of_its_forms(headers, seconds):
    assert wait_asked_by(http_error(429, **headers), reads_http=True) == seconds


def test_the_wait_is_found_in_an_error_that_a_client_has_wrapped():
    wrapper, other = RuntimeError(), KeyError()
    wrapper.__cause__, other.__context__ = other, wrapper
    assert wait_asked_by(wrapper, reads_http=True) is None
    other.exceptions = (ValueError(), http_error(503, Retry_After="4"))
    assert (wait_asked_by(wrapper, reads_http=True), wait_asked_by(wrapper, reads_http=False)) == (4, None)
