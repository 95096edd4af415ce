"""How the cost of reuse grows with ten times the rows, the steps, and the jobs that are stored."""

import argparse
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import pyarrow as pa

import mapper

from .costs import anonymous_bytes, exit_with, in_new_process, new_process, print_header, print_row
from .engines.common import WORKERS, write_batches

GROWTH = 10
ROWS = 100_000
STEPS = 5
JOBS = 100
ROUNDS = 3

SECONDS_A_ROW = 30e-6
EDITED_SHARE = 0.01
BATCH_ROWS = 10_000
ROWS_UNDER_STEPS = 10_000
ROWS_A_SMALL_JOB = 100
SAMPLE_SECONDS = 0.005

MAX_TIME_GROWTH = 12
MAX_BYTES_A_ROW = 100
MAX_ROWS_AGAINST_LEAST = 1.05


def shout(row):
    """Spins by the clock, so that a row is worth looking up on a machine of any speed."""
    deadline = time.perf_counter() + SECONDS_A_ROW
    while time.perf_counter() < deadline:
        pass
    return {"loud": row["text"].upper()}


def add_column(row, step):
    return {f"step {step}": row["id"] + step}


def started_pool(folder):
    """Starting the workers takes a fixed time, which would hide growth."""
    pool = mapper.Pool(workers=WORKERS, cache_dir=folder / "cache")
    pool.map(add_column, {"id": list(range(1000))}, fn_kwargs={"step": -1}, cache=False)
    return pool


def check_shouted(result, texts):
    if any(row != {"text": text, "loud": text.upper()} for row, text in zip(result, texts, strict=True)):
        raise SystemExit("the result differs from a plain loop's")


def misses_of_rows(what, rows_run, least):
    if all(least <= rows <= MAX_ROWS_AGAINST_LEAST * least for rows in rows_run):
        return []
    return [f"{what}: the reruns ran {rows_run} rows, and the least is {least}"]


def edited_texts(rows, edit):
    """Edit 0 is the original. Each other one changes its own random rows of that."""
    edited = set(random.Random(edit).sample(range(rows), round(EDITED_SHARE * rows)))
    return (f"row {number}, edit {edit if number in edited else 0}" for number in range(rows))


def write_edit(folder, rows, edit):
    table = pa.table({"text": list(edited_texts(rows, edit))})
    write_batches(iter(table.to_batches(BATCH_ROWS)), folder / f"{edit}.arrow", pa.ipc.new_file)


def map_edit(folder, rows, edit):
    with started_pool(folder) as pool:
        started = time.monotonic()
        result = pool.map(shout, folder / f"{edit}.arrow")
        ended = time.monotonic()
    check_shouted(result, edited_texts(rows, edit))
    return started, ended, result.history[-1].rows_run


def measure_edit(folder, rows, edit):
    """Seconds, the caller's peak anonymous memory meanwhile, and the rows that were run."""
    write_edit(folder, rows, edit)
    samples = []
    with new_process() as process:
        pid = process.submit(os.getpid).result()
        job = process.submit(map_edit, folder, rows, edit)
        while not job.done():
            samples.append((time.monotonic(), anonymous_bytes(pid)))
            time.sleep(SAMPLE_SECONDS)
    started, ended, rows_run = job.result()
    return ended - started, max(size for moment, size in samples if started <= moment <= ended), rows_run


def rerun_after_edits(folder, rows):
    measure_edit(folder, rows, 0)
    seconds, peaks, rows_run = zip(*(measure_edit(folder, rows, 1 + n) for n in range(ROUNDS)), strict=True)
    misses = misses_of_rows(f"{rows:,} rows", rows_run, round(EDITED_SHARE * rows))
    return statistics.median(seconds), max(peaks), misses


def open_and_read(source, job_folder):
    mapper.load(source)[0]  # Keeps imports off the clock.
    started = time.perf_counter()
    row = mapper.load(job_folder)[ROWS_UNDER_STEPS // 2]
    return time.perf_counter() - started, row


def open_after_steps(folder, steps):
    result = mapper.load({"id": list(range(ROWS_UNDER_STEPS))}).save(folder / "source")
    expected = {"id": ROWS_UNDER_STEPS // 2}
    with started_pool(folder) as pool:
        for step in range(steps):
            before = set((folder / "cache" / "results").iterdir())
            result = pool.map(add_column, result, fn_kwargs={"step": step})
            expected |= add_column(expected, step)
    # Not `result.path`, which names a plain copy.
    [job_folder] = {path for path in (folder / "cache" / "results").iterdir() if path.is_dir()} - before
    runs = [in_new_process(open_and_read, folder / "source", job_folder) for _ in range(ROUNDS)]
    if any(row != expected for _, row in runs):
        raise SystemExit(f"after {steps} steps, the row differs from a plain loop's")
    return statistics.median(seconds for seconds, _ in runs)


def texts_of_job(job):
    return [f"job {job}, row {number}" for number in range(ROWS_A_SMALL_JOB)]


def map_old_and_new_rows(folder, old_job, new_job):
    texts = texts_of_job(old_job) + texts_of_job(new_job)
    with started_pool(folder) as pool:
        started = time.perf_counter()
        result = pool.map(shout, {"text": texts})
        seconds = time.perf_counter() - started
    check_shouted(result, texts)
    return seconds, result.history[-1].rows_run


def store_jobs(folder, jobs):
    with started_pool(folder) as pool:
        for job in range(jobs):
            pool.map(shout, {"text": texts_of_job(job)})


def rerun_among_jobs(folder, jobs):
    """Half of the rows are those of one of the oldest jobs, so that looking at recent ones is not enough."""
    in_new_process(store_jobs, folder, jobs)
    runs = [in_new_process(map_old_and_new_rows, folder, n % jobs, jobs + n) for n in range(ROUNDS)]
    seconds, rows_run = zip(*runs, strict=True)
    return statistics.median(seconds), misses_of_rows(f"{jobs:,} stored jobs", rows_run, ROWS_A_SMALL_JOB)


def at_both_sizes(measure, size, scratch):
    for one in (size, GROWTH * size):
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            yield measure(Path(name), one)


def compare_times(work, size, unit, small, large):
    """Prints a row of the table, and returns the targets that were missed."""
    sizes = f"{size:,} and {GROWTH * size:,} {unit}"
    print_row(work, sizes, f"{small:.4f}", f"{large:.4f}", f"{large / small:.1f}")
    return [f"{sizes}: at most {MAX_TIME_GROWTH} times the time"] if large > MAX_TIME_GROWTH * small else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--rows", ROWS), ("--steps", STEPS), ("--jobs", JOBS)):
        parser.add_argument(option, type=int, default=default, help="the smaller of the two sizes")
    parser.add_argument("--scratch", help="a folder with 1 GB free")
    arguments = parser.parse_args()
    rows, steps, jobs, scratch = arguments.rows, arguments.steps, arguments.jobs, arguments.scratch
    print_header("Work", "Sizes", "Smaller, s", "Larger, s", "Ratio")

    seconds, peaks, row_misses = zip(*at_both_sizes(rerun_after_edits, rows, scratch), strict=True)
    misses = compare_times("Rerun with 1% of the rows edited", rows, "rows", *seconds)
    seconds = at_both_sizes(open_after_steps, steps, scratch)
    misses += compare_times("Open and read a row", steps, "steps", *seconds)
    seconds, job_misses = zip(*at_both_sizes(rerun_among_jobs, jobs, scratch), strict=True)
    misses += compare_times("Rerun with new rows", jobs, "stored jobs", *seconds)
    misses += [miss for group in (*row_misses, *job_misses) for miss in group]

    bytes_a_row = (peaks[1] - peaks[0]) / ((GROWTH - 1) * rows)
    print(
        f"\nIn the rerun after edits, the caller peaks at {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB: "
        f"{bytes_a_row:.0f} bytes for each further row."
    )
    if bytes_a_row >= MAX_BYTES_A_ROW:
        misses.append(f"under {MAX_BYTES_A_ROW} bytes a row in the caller")
    exit_with(misses)


if __name__ == "__main__":
    os.environ["MAPPER_PROGRESS"] = "0"
    main()
