"""`async def`, against an HTTP server on loopback that is slow and sometimes answers 429."""

import asyncio

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from clients import by_asyncio, fetch
from helpers import numbers, wait_until

import mapper

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


def run(pool, service, rows, fn=by_asyncio, **options):
    return pool.map(fn, numbers(rows), fn_kwargs={"url": service.url}, **options)


def too_many(is_limited):
    return lambda x, attempt: (429, {}) if is_limited(x, attempt) else None


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_overlap_up_to_the_concurrency_and_order_is_kept(make_pool, service, workers):
    service.seconds = lambda x: 0.5 if x % 50 == 0 else 0.1
    assert run(make_pool(workers=workers), service, 100, concurrency=10)["y"] == [x * x for x in range(100)]
    assert 8 <= service.most_in_flight <= 10
    assert (list(service.paid).index(0) > list(service.paid).index(1), set(service.requests.values())) == (
        True,
        {1},
    )


def test_a_concurrency_below_the_number_of_workers_holds(pool, service):
    run(pool, service, 6, concurrency=1)
    assert service.most_in_flight == 1


def test_the_concurrency_holds_across_splits(pool, service):
    splits = {"train": mapper.load(numbers(6)), "test": mapper.load(numbers(5))}
    pool.map(by_asyncio, splits, fn_kwargs={"url": service.url}, concurrency=1)
    assert service.most_in_flight == 1


def test_rate_limits_are_retried_and_the_rest_can_be_skipped(pool, service):
    service.refusal = too_many(lambda x, attempt: x == 7 or (x % 3 == 0 and attempt < 3))
    result = run(pool, service, 20, retries=2, on_error="skip")
    assert result["y"] == [x * x for x in range(20) if x != 7]
    assert [(one.row, "429" in one.message) for one in result.failures] == [(7, True)]
    assert service.requests == {x: 3 if x == 7 or x % 3 == 0 else 1 for x in range(20)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_call_is_cancelled(make_pool, service, workers):
    service.seconds = lambda x: 10 if x == 2 else 0
    with pytest.raises(mapper.MapError, match="at row 2") as caught:
        run(make_pool(workers=workers), service, 5, timeout=1, retries=1)
    assert (caught.value.failures[0].kind, service.requests[2]) == ("timeout", 2)


def test_a_cancelled_job_collects_the_calls_that_it_has_made(pool, service):
    service.seconds = lambda x: 0.1
    future = pool.submit(by_asyncio, numbers(300), fn_kwargs={"url": service.url}, concurrency=8)
    wait_until(lambda: len(service.answered) >= 20)
    future.cancel()
    assert run(pool, service, 300)["y"] == [x * x for x in range(300)]
    assert set(service.requests.values()) == {1}


def test_batches_overlap_and_are_halved_like_any_others(make_pool, service):
    async def squares(batch, url):
        return {"y": [await fetch(url, x) for x in batch["x"]]}

    service.refusal = too_many(lambda x, attempt: x == 5)
    service.holds_until_in_flight = 6
    result = run(make_pool(workers=1), service, 12, squares, batched=True, batch_size=2, on_error="skip")
    assert (result["y"], service.most_in_flight) == ([x * x for x in range(12) if x != 5], 6)


@pytest.mark.parametrize("options", [{}, {"batched": True, "batch_size": 1}])
def test_input_that_has_been_mapped_is_let_go(make_pool, tmp_path, options):
    async def held(_):
        size = pa.total_allocated_bytes()
        return {"held": [size] if options else size}

    path = tmp_path / "blobs.parquet"
    pq.write_table(pa.table({"blob": [bytes(2 << 20)] * 50}), path, row_group_size=1)
    pool = make_pool(workers=0, shard_size=10**6)
    sizes = pool.map(held, path, remove_columns="blob", concurrency=1, **options)["held"]
    assert max(sizes) - sizes[0] < 40 << 20


class Client:
    def __init__(self):
        self.lock = asyncio.Lock()

    async def __call__(self, row):
        async with self.lock:
            await asyncio.sleep(0.001)
        row["items"].append(row.pop("x"))
        return row


def test_every_kind_of_job_may_be_async(mapped, shardings):
    async def is_odd(row):
        return row["x"] % 2

    async def twice(row):
        for _ in range(2):
            yield {"y": row["x"]}

    async def total(batch):
        return sum(batch["x"])

    assert mapped(Client, {"x": [1, 2, 3], "items": [[0]] * 3})[:] == {"items": [[0, 1], [0, 2], [0, 3]]}
    assert mapped(is_odd, numbers(5), "filter")["x"] == [1, 3]
    assert mapped(twice, numbers(2), "flat_map")["y"] == [0, 0, 1, 1]
    assert shardings[0].reduce(total, int.__add__, numbers(5), batch_size=2) == 10
    with pytest.raises(ValueError, match="seed"):
        mapped(is_odd, numbers(1), seed=0)
