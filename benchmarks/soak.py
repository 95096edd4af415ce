"""Kill workers, templates and callers at random, resume with other settings, and check every row."""

import argparse
import contextlib
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

import mapper
from mapper.results.status import verify

ROWS = 3000
ROW_SECONDS = 0.003
LEFTOVER_SECONDS = 5


def transform(row, seconds):
    """Its types widen along the input, so that shards are rewritten too."""
    x = row["x"]
    time.sleep(seconds)
    return {
        "number": None if x < 500 else x if x < 2000 else x / 4,
        "nested": {"text": str(x) * (x % 7), **({"late": [x]} if x > 2500 else {})},
        "array": np.full((x % 5, 300), x + row["edition"], np.int32),
    }


def transform_and_overwrite(row, seconds):
    """So few rows change `note` that most shards have to take it in afterwards."""
    return {**transform(row, seconds), **({"note": "changed"} if row["x"] % 997 == 0 else {})}


def transform_batch(batch, seconds):
    pairs = zip(batch["x"], batch["edition"], strict=True)
    rows = [transform({"x": x, "edition": edition}, seconds) for x, edition in pairs]
    return {name: [row[name] for row in rows] for name in rows[0]}


def is_cached(job):
    return job % 4 >= 2


def input_of(job):
    """Half of its rows were in the last job of its kind, in another order."""
    starts = list(range(0, ROWS, 100))
    random.Random(job).shuffle(starts)
    xs = [x for start in starts for x in range(start, start + 100)]
    editions = [(job // 4 + x // 3 % 2) // 2 * 2 + is_cached(job) for x in xs]
    return {"x": xs, "edition": editions, "note": [f"{x} in job {job}" for x in xs]}


def compute(pool, job, seconds, **options):
    """Jobs take turns by row and by batch. Each maps what a filter in the cache has kept."""
    kept = pool.filter(lambda row: row["x"] % 50 != 1, input_of(job))
    options |= {"batched": True, "batch_size": 16} if job % 2 else {}
    fn = transform_batch if job % 2 else transform_and_overwrite
    return pool.map(fn, kept, fn_kwargs={"seconds": seconds}, reuse="rows", **options)


def run_job(folder, job, workers, shard_size):
    folder, job = Path(folder), int(job)
    with mapper.Pool(
        workers=workers, shard_size=shard_size, cache_dir=folder / "cache", progress=False
    ) as pool:
        (folder / "begun").touch()
        result = compute(pool, job, ROW_SECONDS, output=None if is_cached(job) else folder / str(job))
    (folder / "result").write_bytes(pickle.dumps((result, result.path)))


def check(folder, job):
    """Returns how many rows the job reused."""
    with (
        tempfile.TemporaryDirectory() as other,
        mapper.Pool(workers=0, cache_dir=other, progress=False) as pool,
    ):
        expected = compute(pool, job, 0, output=Path(other, "undisturbed")).to_arrow()
    result, path = pickle.loads((folder / "result").read_bytes())
    plain = pa.concat_tables(pa.ipc.open_file(one).read_all() for one in sorted(path.glob("*.arrow")))
    if not all(table.equals(expected, check_metadata=True) for table in (result.to_arrow(), plain)):
        raise SystemExit(f"{path} differs from an undisturbed run")
    strays = [one.name for one in path.iterdir() if one.suffix != ".arrow"]
    if verify(path).damage or strays != ["_manifest.json"]:
        raise SystemExit(f"{path} has damage or stray files: {strays}")
    return result.history[-1].rows_reused


def strike(caller, chooser):
    """Returns what was hit, if it was there, and all the caller's descendants at that moment."""
    templates = caller.children()
    workers = [worker for template in templates for worker in template.children()]
    name, victims, number = chooser.choice(
        [
            *[("a worker", chooser.sample(workers, min(len(workers), 1)), signal.SIGKILL)] * 3,
            ("the template", templates, signal.SIGKILL),
            ("the caller, by SIGKILL", [caller], signal.SIGKILL),
            ("the caller, by SIGTERM", [caller], signal.SIGTERM),
            ("the caller, by Ctrl-C", [caller], signal.SIGINT),
            ("everything", [caller, *templates, *workers], signal.SIGKILL),
        ]
    )
    for victim in victims:
        victim.send_signal(number)
    return name if victims else None, templates + workers


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def run_once(folder, job, chooser, tally):
    """One run of the job under fire. Returns whether it finished, and how long its descendants outlived it."""
    settings = [job, chooser.randint(1, 4), chooser.choice(["auto", "auto", 7, 50, 400])]
    command = [sys.executable, "-m", __spec__.name, "--job", *map(str, [folder, *settings])]
    (folder / "begun").unlink(missing_ok=True)
    caller = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    while caller.poll() is None and not (folder / "begun").exists():
        time.sleep(0.01)
    descendants, hit = [], []
    while caller.poll() is None and not any("caller" in name or name == "everything" for name in hit):
        with contextlib.suppress(psutil.TimeoutExpired):
            caller.wait(chooser.uniform(0.05, 1.0))
        with contextlib.suppress(psutil.NoSuchProcess):
            name, found = strike(caller, chooser)
            descendants += found
            hit += [name] if name else []
    caller.wait()
    ended_at = time.monotonic()
    while any(map(is_running, descendants)):
        if time.monotonic() - ended_at > LEFTOVER_SECONDS:
            raise SystemExit(f"processes outlived their caller: {descendants}")
        time.sleep(0.005)
    lingered = time.monotonic() - ended_at
    errors = caller.communicate()[1]
    tally.update(hit)
    # A job gives up when its first worker is killed while starting, or one row's worker three times.
    gave_up = "MapError" in errors and ("SIGKILL" in errors or "lost its template" in errors)
    if caller.returncode == 1 and not gave_up and "KeyboardInterrupt" not in errors:
        raise SystemExit(f"the job failed:\n{errors}")
    return caller.returncode == 0, lingered


def soak(kills, seed):
    chooser, tally = random.Random(seed), Counter()
    jobs = runs = reused = longest_linger = 0
    with tempfile.TemporaryDirectory() as folder:
        while tally.total() < kills:
            is_finished = False
            while not is_finished:
                is_finished, lingered = run_once(Path(folder), jobs, chooser, tally)
                runs, longest_linger = runs + 1, max(longest_linger, lingered)
            reused += check(Path(folder), jobs)
            jobs += 1
    for name, count in tally.most_common():
        print(f"{count:5} kills of {name}")
    print(
        f"{tally.total()} kills, {runs} runs, {jobs} jobs of {ROWS:,} rows: no row lost, doubled or altered."
    )
    print(f"{reused:,} rows were reused from earlier jobs.")
    print(f"Descendants outlived their caller by at most {longest_linger:.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell may have it ignored.
    if arguments.job:
        run_job(*arguments.job)
    else:
        soak(arguments.kills, arguments.seed)
