"""Across random kills, Ctrl-Cs and failures, only those calls are made again that the contract gives up."""

import json
import random
import signal
import time

import psutil
import pytest
from helpers import REPOSITORY, wait_until

JOB = """
import functools, json, sys, time
import clients, mapper

url, client, method, options = sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4])

def shaped(row, answer):
    with open("returned.log", "a") as log:
        log.write(f"{row['x']} {time.monotonic()}\\n")
    return {"map": answer, "filter": answer["y"] % 3 > 0, "flat_map": [answer] * (row["x"] % 3)}[method]

class Plain:
    def __init__(self):
        own = getattr(clients, client)
        self.ask = own(url) if isinstance(own, type) else functools.partial(own, url=url)

    def __call__(self, row):
        return shaped(row, self.ask(row))

class Async(Plain):
    async def __call__(self, row):
        return shaped(row, await self.ask(row))

with mapper.Pool(workers=options.pop("workers"), progress=False) as pool:
    fn = Async if "concurrency" in options else Plain
    result = getattr(pool, method)(fn, {"x": list(range(ROWS))}, version="1", **options)
    print(json.dumps([list(result["x" if method == "filter" else "y"]), len(result.failures)]))
"""
ROWS = 500
WAYS = [
    ("by_urllib", {}),
    ("by_requests", {"threads": 6}),
    ("ByHttpx", {"threads": 6}),
    ("ByAsyncHttpx", {"concurrency": 6}),
    ("by_aiohttp", {"concurrency": 6}),
    ("ByOpenai", {"concurrency": 6}),
]
EXPECTED = {
    "map": [x * x for x in range(ROWS)],
    "filter": [x for x in range(ROWS) if x % 3],
    "flat_map": [x * x for x in range(ROWS) for _ in range(x % 3)],
}


def returns(folder):
    lines = (
        (folder / "returned.log").read_text().split("\n")[:-1] if (folder / "returned.log").exists() else []
    )
    return [(int(x), float(at)) for x, at in map(str.split, lines)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_only_a_kill_repeats_calls_that_returned_and_only_those_of_its_last_two_seconds(
    scripts, service, seed
):
    chance, (client, lanes) = random.Random(seed), WAYS[seed % len(WAYS)]
    method, path = chance.choice(list(EXPECTED)), scripts.write("job.py", JOB.replace("ROWS", str(ROWS)))
    delays = [chance.choice([0.01] * 30 + [0.4]) * (4 if lanes else 1) for _ in range(ROWS)]
    service.seconds, service.limit = lambda x: min(delays[x], 0.4), 90
    service.refusal = lambda x, attempt: (500, {}) if attempt == 1 and x % 37 == 5 else None
    fixed = {
        **lanes,
        "rate_limit": "100/s",
        "output": chance.choice(["out", None]),
        "reuse": chance.choice(["auto", False]),
    }

    def start(**options):
        options = {**fixed, "workers": chance.choice([0, 1, 2]), **options}
        return scripts.start(
            path,
            service.url,
            client,
            method,
            json.dumps(options),
            env={"PYTHONPATH": str(REPOSITORY / "tests")},
        )

    kills = []
    for stop in chance.sample(["kill", "kill worker", "ctrl-c", "raise"], 4):
        before = len(returns(scripts.folder))
        job = start(on_error="raise" if stop == "raise" else chance.choice(["skip", "defer"]))
        wait_until(lambda: len(returns(scripts.folder)) > before or job.poll() is not None)  # noqa: B023
        time.sleep(chance.uniform(0, 2.6))
        if job.poll() is None and stop != "raise":
            family = psutil.Process(job.pid).children(recursive=True)
            if stop == "kill worker" and family[1:]:
                family[-1].kill()
                kills.append(time.monotonic())
                time.sleep(0.5)
            job.send_signal(signal.SIGKILL if stop == "kill" else signal.SIGINT)
            kills += [time.monotonic()] * (stop == "kill")
        job.communicate(timeout=100)
    stdout, stderr = start(on_error="skip", retries=1, retry_failed=True).communicate(timeout=100)
    assert stdout, stderr
    assert json.loads(stdout) == [EXPECTED[method], 0]
    last = dict(found := returns(scripts.folder))
    repeated = [at for x, at in found if at != last[x]]
    assert [at for at in repeated if not any(kill - 2 < at < kill + 1 for kill in kills)] == []
