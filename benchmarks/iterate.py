"""Edit a pipeline of five cached steps four times, and compare each rerun with the least that it must do."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import mapper

from . import pipeline
from .costs import cost_in, exit_with, print_header, print_row
from .engines.common import WORKERS

ROWS = 12_000
FILES = 10
MODEL = "openai-community/gpt2"
SCAN_BATCH_ROWS = 1000
SCAN_ROUNDS = 5

MATCHED_SECONDS_A_ROW = 20e-6
MAX_ROWS_AGAINST_LEAST = 1.05
MAX_FIRST_BYTES_AGAINST_LEAST = 1.1
MAX_LATER_SHARE_OF_BYTES = 0.05
MAX_SCAN_AGAINST_PLAIN = 1.25


@dataclass(frozen=True)
class Change:
    name: str
    factor: float
    threshold: float
    files: list[list[dict]]


def changes(rows):
    added = max(1, rows // 100)
    documents = pipeline.documents(rows + 2 * added)
    files = [documents[rows * number // FILES : rows * (number + 1) // FILES] for number in range(FILES)]
    with_new_file = [*files, documents[rows : rows + added]]
    with_longer_file = [list(file) for file in with_new_file]
    middle = rows // FILES // 2
    with_longer_file[FILES // 2][middle:middle] = documents[rows + added :]
    return [
        Change("First run", 1.0, 0.50, files),
        Change("The score times 1.001", 1.001, 0.50, files),
        Change("Threshold 0.50 to 0.51", 1.001, 0.51, files),
        Change("1% more rows, in a new file", 1.001, 0.51, with_new_file),
        Change("1% more rows, inside a file", 1.001, 0.51, with_longer_file),
    ]


def write_changed_files(folder, files):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(files):
        path, table = folder / f"{number:02}.parquet", pa.Table.from_pylist(rows)
        if not (path.exists() and pq.read_table(path).equals(table)):
            pq.write_table(table, path)


def run_steps(pool, steps, corpus):
    """Each step's result."""
    return list(itertools.accumulate(steps, lambda rows, step: step.run(pool, rows), initial=corpus))[1:]


def rows_run_now(result, earlier_runs):
    """A cache hit shows the entry of the run that made it, which must not count twice."""
    entry = result.history[-1]
    run = (entry.function, entry.started, entry.seconds)
    is_hit = run in earlier_runs
    earlier_runs.add(run)
    return 0 if is_hit else entry.rows_run


def has_rows(result, expected):
    return len(result) == len(expected) and all(
        np.array_equal(row["tokens"], wanted["tokens"])
        and row | {"tokens": None} == wanted | {"tokens": None}
        for row, wanted in zip(result, expected, strict=True)
    )


def misses_of_rows(change, steps, rows_run, leasts):
    for step, rows, least in zip(steps, rows_run, leasts, strict=True):
        is_matched = least.seconds_a_row > MATCHED_SECONDS_A_ROW
        # Fewer than the least would mean that the history is wrong.
        if is_matched and not least.rows <= rows <= MAX_ROWS_AGAINST_LEAST * least.rows:
            yield f"{change.name}: {step.fn.__name__} ran {rows:,} rows, and the least is {least.rows:,}"


def run_changes(pool, folder, changes):
    """Prints the table, and returns the last result and the targets that were missed."""
    tokenizer_file = huggingface_hub.hf_hub_download(MODEL, "tokenizer.json")
    input_bytes = sum(pa.Table.from_pylist(rows).nbytes for rows in changes[0].files)
    print(f"{sum(map(len, changes[0].files)):,} rows, {input_bytes / 1e6:.1f} MB.\n")
    print_header("Change", "Seconds", "Rows run", "Least", "Rows tokenised", "Least", "MB written", "Least")
    plain_loop, earlier_runs, misses = pipeline.PlainLoop(), set(), []
    for change in changes:
        write_changed_files(folder / "corpus", change.files)
        steps = pipeline.steps(tokenizer_file, change.factor, change.threshold)
        with cost_in(folder / "cache") as cost:
            results = run_steps(pool, steps, folder / "corpus")
        expected, leasts = plain_loop.run(steps, [row for file in change.files for row in file])
        if not has_rows(results[-1], expected):
            raise SystemExit(f"{change.name}: the result differs from a plain loop's")

        rows_run = [rows_run_now(result, earlier_runs) for result in results]
        least_rows, least_bytes = sum(least.rows for least in leasts), sum(least.bytes for least in leasts)
        counts = (f"{rows:,}" for rows in (sum(rows_run), least_rows, rows_run[-1], leasts[-1].rows))
        megabytes = (f"{size / 1e6:,.2f}" for size in (cost.bytes_written, least_bytes))
        print_row(change.name, f"{cost.seconds:.2f}", *counts, *megabytes)

        misses += misses_of_rows(change, steps, rows_run, leasts)
        if change is changes[0]:
            allowed = first_allowed = MAX_FIRST_BYTES_AGAINST_LEAST * least_bytes + input_bytes
        else:
            allowed = MAX_LATER_SHARE_OF_BYTES * first_allowed
        if cost.bytes_written > allowed:
            misses.append(f"{change.name}: at most {allowed / 1e6:,.2f} MB written")
    row_costs = (
        f"{step.fn.__name__} {least.seconds_a_row * 1e6:,.0f}"
        for step, least in zip(steps, leasts, strict=True)
    )
    print(f"\nMicroseconds a row in the plain loop: {', '.join(row_costs)}.\n")
    return results[-1], misses


def scan_python(dataset):
    for _ in dataset.iter(SCAN_BATCH_ROWS):
        pass


def scan_arrow(dataset):
    """Reads the values, since a slice of a mapped file costs nothing until then."""
    for table in dataset.with_format("arrow").iter(SCAN_BATCH_ROWS):
        for column in (table["score"], table["words"], pc.list_flatten(table["tokens"])):
            pc.sum(column)
        for column in (table["name"], table["text"]):
            pc.sum(pc.utf8_length(column))


def seconds_for(scan, dataset):
    started = time.perf_counter()
    scan(dataset)
    return time.perf_counter() - started


def compare_scans(title, scan, cached, plain):
    """Prints a row of the table, and returns the cached result's time against the plain folder's."""
    pairs = [(seconds_for(scan, cached), seconds_for(scan, plain)) for _ in range(SCAN_ROUNDS)]
    cached_seconds, plain_seconds = map(statistics.median, zip(*pairs, strict=True))
    ratio = cached_seconds / plain_seconds
    print_row(title, f"{cached_seconds:.3f}", f"{plain_seconds:.3f}", f"{ratio:.2f}")
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--scratch", help="a folder with 1 GB free")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        folder = Path(name)
        with mapper.Pool(workers=WORKERS, cache_dir=folder / "cache") as pool:
            result, misses = run_changes(pool, folder, changes(arguments.rows))
        plain = result.save(folder / "plain")
        print_header("Scan", "Last result, s", "Plain folder, s", "Ratio")
        if compare_scans("Python values", scan_python, result, plain) > MAX_SCAN_AGAINST_PLAIN:
            misses.append(f"a scan in at most {MAX_SCAN_AGAINST_PLAIN} times a plain folder's time")
        compare_scans("Arrow", scan_arrow, result, plain)
    exit_with(misses)


if __name__ == "__main__":
    os.environ["MAPPER_PROGRESS"] = "0"
    main()
