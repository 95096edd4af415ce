"""Kill workers, templates and callers at random, resume with other settings, and check every row."""

import argparse
import contextlib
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
LEFTOVER_SECONDS = 5


def transform(row):
    """Its types widen along the input, so that shards are rewritten too."""
    x = row["x"]
    time.sleep(0.002)
    return {
        "number": None if x < 500 else x if x < 2000 else x / 4,
        "nested": {"text": str(x) * (x % 7), **({"late": [x]} if x > 2500 else {})},
        "array": np.full((x % 5, 300), x, np.int32),
    }


def transform_batch(batch):
    rows = [transform({"x": x}) for x in batch["x"]]
    return {name: [row[name] for row in rows] for name in rows[0]}


def run_job(output, is_batched, workers, shard_size):
    options = {"batched": True, "batch_size": 16} if is_batched == "True" else {}
    with mapper.Pool(workers=workers, shard_size=shard_size, progress=False) as pool:
        pool.map(transform_batch if options else transform, {"x": range(ROWS)}, output=output, **options)


def check(output, expected):
    result = mapper.load(output)
    plain = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in sorted(output.glob("*.arrow")))
    if not (result.to_arrow().equals(expected, check_metadata=True) and plain.equals(expected)):
        raise SystemExit(f"{output} differs from an undisturbed run")
    strays = [path.name for path in output.iterdir() if path.suffix != ".arrow"]
    if verify(output).damage or strays != ["_manifest.json"]:
        raise SystemExit(f"{output} has damage or stray files: {strays}")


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


def run_once(output, is_batched, chooser, tally):
    """One run of the job under fire. Returns whether it finished, and how long its descendants outlived it."""
    settings = [is_batched, chooser.randint(1, 4), chooser.choice(["auto", "auto", 7, 50, 400])]
    command = [sys.executable, "-m", __spec__.name, "--job", *map(str, [output, *settings])]
    caller = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    while caller.poll() is None and not (output / "_mapper/lock").exists():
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
    jobs = runs = longest_linger = 0
    with tempfile.TemporaryDirectory() as folder:
        with mapper.Pool(workers=0, progress=False) as pool:
            expected = pool.map(transform, {"x": range(ROWS)}, output=Path(folder, "undisturbed")).to_arrow()
        while tally.total() < kills:
            output, is_finished = Path(folder, str(jobs)), False
            while not is_finished:
                is_finished, lingered = run_once(output, jobs % 2 == 1, chooser, tally)
                runs, longest_linger = runs + 1, max(longest_linger, lingered)
            check(output, expected)
            jobs += 1
    for name, count in tally.most_common():
        print(f"{count:5} kills of {name}")
    print(
        f"{tally.total()} kills, {runs} runs, {jobs} jobs of {ROWS:,} rows: no row lost, doubled or altered."
    )
    print(f"Descendants outlived their caller by at most {longest_linger:.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell may have it ignored.
    if arguments.job:
        run_job(*arguments.job)
    else:
        soak(arguments.kills, arguments.seed)
