"""`async def`, against an HTTP server on loopback that is slow and sometimes answers 429."""

import asyncio
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, wait_until

import mapper

pytestmark = pytest.mark.filterwarnings("ignore:.* failed and .* left out")


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.finished = Counter(), []
        self.in_flight = self.most_in_flight = self.holds_until_in_flight = 0
        self.lock = threading.Lock()
        self.seconds = lambda x: 0.1
        self.is_limited = lambda x, attempt: False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, x = self.server, int(self.path[1:])
        with server.lock:
            server.requests[x] += 1
            server.in_flight += 1
            server.most_in_flight = max(server.most_in_flight, server.in_flight)
        wait_until(lambda: server.most_in_flight >= server.holds_until_in_flight)
        time.sleep(server.seconds(x))
        with server.lock:
            server.in_flight -= 1
            server.finished.append(x)
        self.send_response(429 if server.is_limited(x, server.requests[x]) else 200)
        self.end_headers()
        self.wfile.write(str(x * x).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def get(port, x):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(f"GET /{x} HTTP/1.0\r\n\r\n".encode())
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.close()
    if b" 200 " not in head:
        raise ConnectionError(head.decode().splitlines()[0])
    return int(body)


async def square(row, port):
    return {"y": await get(port, row["x"])}


def run(pool, server, rows, fn=square, **options):
    return pool.map(fn, numbers(rows), fn_kwargs={"port": server.server_port}, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_calls_overlap_up_to_the_concurrency_and_order_is_kept(make_pool, server, workers):
    server.seconds = lambda x: 0.5 if x % 50 == 0 else 0.1
    assert run(make_pool(workers=workers), server, 100, concurrency=10)["y"] == [x * x for x in range(100)]
    assert 8 <= server.most_in_flight <= 10
    assert (server.finished.index(0) > server.finished.index(1), set(server.requests.values())) == (True, {1})


def test_a_concurrency_below_the_number_of_workers_holds(pool, server):
    run(pool, server, 6, concurrency=1)
    assert server.most_in_flight == 1


def test_the_concurrency_holds_across_splits(pool, server):
    splits = {"train": mapper.load(numbers(6)), "test": mapper.load(numbers(5))}
    pool.map(square, splits, fn_kwargs={"port": server.server_port}, concurrency=1)
    assert server.most_in_flight == 1


def test_rate_limits_are_retried_and_the_rest_can_be_skipped(pool, server):
    server.is_limited = lambda x, attempt: x == 7 or (x % 3 == 0 and attempt < 3)
    result = run(pool, server, 20, retries=2, on_error="skip")
    assert result["y"] == [x * x for x in range(20) if x != 7]
    assert [(one.row, "429" in one.message) for one in result.failures] == [(7, True)]
    assert server.requests == {x: 3 if x == 7 or x % 3 == 0 else 1 for x in range(20)}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_call_is_cancelled(make_pool, server, workers):
    server.seconds = lambda x: 10 if x == 2 else 0
    with pytest.raises(mapper.MapError, match="at row 2") as caught:
        run(make_pool(workers=workers), server, 5, timeout=1, retries=1)
    assert (caught.value.failures[0].kind, server.requests[2]) == ("timeout", 2)


def test_a_cancelled_job_collects_the_calls_that_it_has_made(pool, server):
    future = pool.submit(square, numbers(300), fn_kwargs={"port": server.server_port}, concurrency=8)
    wait_until(lambda: len(server.finished) >= 20)
    future.cancel()
    assert run(pool, server, 300)["y"] == [x * x for x in range(300)]
    assert set(server.requests.values()) == {1}


def test_batches_overlap_and_are_halved_like_any_others(make_pool, server):
    async def squares(batch, port):
        return {"y": [await get(port, x) for x in batch["x"]]}

    server.is_limited = lambda x, attempt: x == 5
    server.holds_until_in_flight = 6
    result = run(make_pool(workers=1), server, 12, squares, batched=True, batch_size=2, on_error="skip")
    assert (result["y"], server.most_in_flight) == ([x * x for x in range(12) if x != 5], 6)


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
