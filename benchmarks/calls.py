"""Calls to a service on loopback that takes 50 ms: under a rate, beside a bare asyncio loop, and as previewed."""

import asyncio
import contextlib
import http.client
import json
import logging
import multiprocessing
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import numpy as np

import mapper

from .costs import exit_with, print_header, print_row

CALLS, CALL_SECONDS, RATE = 20_000, 0.05, 500
MIN_SHARE_OF_RATE, MAX_SHARE_IN_A_SECOND, MIN_SHARE_OF_BARE, MAX_PROJECTION_ERROR = 0.95, 1.02, 0.8, 0.3


def serve(listening):
    """`GET /7` answers 49. `GET /arrivals` gives the times of the requests since it was last asked."""
    arrivals = []

    class Connection(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport, self.unread = transport, b""

        def data_received(self, data):
            *requests, self.unread = (self.unread + data).split(b"\r\n\r\n")
            for path in (request.split()[1][1:] for request in requests):
                if path == b"arrivals":
                    self.reply(arrivals)
                    arrivals.clear()
                else:
                    arrivals.append(time.monotonic())
                    asyncio.get_running_loop().call_later(CALL_SECONDS, self.reply, int(path) ** 2)

        def reply(self, value):
            body = json.dumps(value).encode()
            self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    async def main():
        await (
            await asyncio.get_running_loop().create_server(Connection, sock=listening, backlog=2048)
        ).serve_forever()

    asyncio.run(main())


@contextlib.contextmanager
def service():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        process = multiprocessing.get_context("spawn").Process(target=serve, args=[listening])
        process.start()
        try:
            yield listening.getsockname()[1]
        finally:
            process.kill()


class AsyncClient:
    def __init__(self, port):
        self.url, self.session = f"http://127.0.0.1:{port}", None

    async def __call__(self, row):
        started = time.monotonic()
        self.session = self.session or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        async with self.session.get(f"{self.url}/{row['x']}") as response:
            return {"y": int(await response.read()), "started": started}


class PlainClient:
    def __init__(self, port):
        self.port, self.own = port, threading.local()

    def get(self, path):
        if not hasattr(self.own, "connection"):
            self.own.connection = http.client.HTTPConnection("127.0.0.1", self.port)
        self.own.connection.request("GET", f"/{path}")
        return json.load(self.own.connection.getresponse())

    def __call__(self, row):
        return {"started": time.monotonic(), "y": self.get(row["x"])}


def bare_seconds(port, concurrency):
    async def main():
        client, rows, results = AsyncClient(port), iter(range(CALLS)), {}

        async def lane():
            for x in rows:
                results[x] = await client({"x": x})

        await asyncio.gather(*(lane() for _ in range(concurrency)))
        await client.session.close()

    started = time.perf_counter()
    asyncio.run(main())
    return time.perf_counter() - started


def bare_thread_seconds(port, threads):
    client, rows = PlainClient(port), iter(range(CALLS))
    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as lanes:
        list(lanes.map(lambda _: [client({"x": x}) for x in rows], range(threads)))
    return time.perf_counter() - started


@contextlib.contextmanager
def new_pool():
    with (
        tempfile.TemporaryDirectory() as cache,
        mapper.Pool(workers=2, cache_dir=cache, progress=False) as pool,
    ):
        yield pool


def timed_map(pool, client, port, rows=CALLS, **options):
    started = time.perf_counter()
    result = pool.map(client, {"x": np.arange(rows)}, fn_kwargs={"port": port}, **options)
    seconds = time.perf_counter() - started
    if result["y"] != [x * x for x in range(rows)]:
        raise SystemExit("the result is wrong")
    return seconds, result


def most_in_a_second(times):
    times = np.sort(times)
    return int((np.searchsorted(times, times + 1) - np.arange(len(times))).max())


def under_a_rate(port, misses):
    print_header(
        f"{CALLS:,} calls at {RATE}/s",
        "Seconds",
        "Share of the rate",
        "Most begun in a second",
        "Most arrived",
        "Shards",
    )
    for name, client, options in [
        ("`async def`", AsyncClient, {}),
        ("`threads=64`", PlainClient, {"threads": 64}),
    ]:
        PlainClient(port).get("arrivals")
        with new_pool() as pool:
            seconds, result = timed_map(pool, client, port, rate_limit=f"{RATE}/s", **options)
            begun, shards = most_in_a_second(list(result["started"])), len(list(result.path.glob("*.arrow")))
        arrivals = PlainClient(port).get("arrivals")
        share, arrived = CALLS / seconds / RATE, most_in_a_second(arrivals)
        print_row(name, f"{seconds:.1f}", f"{share:.3f}", *map(str, (begun, arrived, shards)))
        if (
            share < MIN_SHARE_OF_RATE
            or max(begun, arrived) > MAX_SHARE_IN_A_SECOND * RATE
            or len(arrivals) != CALLS
        ):
            misses.append(f"{name} does not keep to the rate")


def beside_a_bare_loop(port, misses):
    print_header(
        "In flight", "Bare loop, calls/s", "`async def`", "Share", "`threads`", "Share", "Bare threads"
    )
    for concurrency in (64, 256):
        bare, cells = bare_seconds(port, concurrency), []
        for client, option in ((AsyncClient, "concurrency"), (PlainClient, "threads")):
            with new_pool() as pool:
                seconds = timed_map(pool, client, port, **{option: concurrency})[0]
            cells += [f"{CALLS / seconds:,.0f}", f"{bare / seconds:.2f}"]
            if bare / seconds < MIN_SHARE_OF_BARE:
                misses.append(f"{option}={concurrency} is behind the bare loop")
        on_threads = bare_thread_seconds(port, concurrency)
        print_row(str(concurrency), f"{CALLS / bare:,.0f}", *cells, f"{CALLS / on_threads:,.0f}")


def projections(port, misses):
    print_header("Preview of 100 rows", "Projected s", "Taken", "Projected kB", "Written")
    for name, client, rows, options in [
        ("One call at a time, 500 rows", PlainClient, 500, {}),
        ("`threads=16`, 3,000 rows", PlainClient, 3000, {"threads": 16}),
        ("`async def`, 10,000 rows", AsyncClient, 10_000, {}),
        ("The same at 500/s, 5,000 rows", AsyncClient, 5000, {"rate_limit": "500/s"}),
    ]:
        with new_pool() as pool:
            preview = pool.preview(client, {"x": np.arange(rows)}, fn_kwargs={"port": port}, **options)
            seconds, result = timed_map(pool, client, port, rows, **options)
            written = result.history[-1].bytes_written
        print_row(
            name,
            f"{preview.seconds:.1f}",
            f"{seconds:.1f}",
            f"{preview.bytes / 1000:.0f}",
            f"{written / 1000:.0f}",
        )
        if max(abs(preview.seconds / seconds - 1), abs(preview.bytes / written - 1)) > MAX_PROJECTION_ERROR:
            misses.append(f"the projection is off for {name}")


def main():
    misses = []
    logging.getLogger("asyncio").disabled = True  # A session that a worker keeps is never closed.
    with service() as port:
        for part in (under_a_rate, beside_a_bare_loop, projections):
            part(port, misses)
    exit_with(misses)


if __name__ == "__main__":
    main()
