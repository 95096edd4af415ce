"""Add a small column to a stored dataset of large rows, beside Lance and `datasets`.

Each engine is imported and run in a process of its own, since Lance is not safe to fork. The clock runs from
opening the dataset to a stored result.
"""

import argparse
import os
import random
import shutil
import statistics
import tempfile
import zlib
from pathlib import Path

import pyarrow as pa

import mapper

from .costs import cost_in, exit_with, in_new_process, print_header, print_row
from .engines.common import WORKERS, sync, write_batches

ROWS = 20_000
BYTES_A_ROW = 50_000
BATCH_ROWS = 200
ROUNDS = 3
MAX_TIME_AGAINST_LANCE = 1.5
MAX_BYTES_WRITTEN = 1_000_000

WORDS = ("a", "the", "red", "small", "dog", "boat", "street", "on", "near", "at", "night")
EARLIER_JOB_ROWS = {"caption": [f"caption {number}" for number in range(1000)]}


def count_words(row):
    return {"words": len(row["caption"].split())}


def count_characters(row):
    return {"characters": len(row["caption"])}


def seeded_batches(rows):
    generator = random.Random(0)
    for start in range(0, rows, BATCH_ROWS):
        span = range(min(BATCH_ROWS, rows - start))
        images = [generator.randbytes(BYTES_A_ROW) for _ in span]
        captions = [" ".join(generator.choices(WORDS, k=generator.randint(5, 30))) for _ in span]
        yield pa.record_batch({"image": images, "caption": captions})


def comparable(rows):
    return [(zlib.crc32(row["image"]), row["caption"], row["words"]) for row in rows]


def rows_of(batches):
    return (row for batch in batches for row in batch.to_pylist())


def write_inputs(folder, rows):
    import lance

    write_batches(seeded_batches(rows), stream := folder / "input.hf.arrow", pa.ipc.new_stream)
    lance.write_dataset(pa.ipc.open_stream(pa.memory_map(str(stream))), folder / "input.lance")
    mapper.load(stream).save(folder / "input.result")
    sync(list(folder.rglob("*")))  # Or the first engine to sync would wait for these files.


def run_mapper(folder, output):
    with mapper.Pool(workers=WORKERS, cache_dir=output) as pool:
        pool.map(count_characters, EARLIER_JOB_ROWS)
        with cost_in(folder) as cost:
            result = pool.map(count_words, mapper.load(folder / "input.result"))
    return cost, comparable(result)


def run_lance(folder, output):
    import lance

    def add_columns(path, fn):
        def for_batch(batch):
            return pa.RecordBatch.from_pylist([fn(row) for row in batch.to_pylist()])

        lance.dataset(path).add_columns(for_batch, read_columns=["caption"])

    # An earlier job, as ours has: the first starts Lance's threads.
    lance.write_dataset(pa.table(EARLIER_JOB_ROWS), output / "earlier")
    add_columns(output / "earlier", count_characters)
    with cost_in(folder) as cost:
        add_columns(folder / "input.lance", count_words)
    result = lance.dataset(folder / "input.lance")
    rows = comparable(rows_of(result.to_batches(batch_size=BATCH_ROWS)))
    result.drop_columns(["words"])  # Lance changes the dataset in place, and the next round must compute.
    return cost, rows


def run_datasets(folder, output):
    import datasets

    datasets.disable_progress_bars()
    with cost_in(folder) as cost:
        dataset = datasets.Dataset.from_file(str(folder / "input.hf.arrow"))
        result = dataset.map(count_words, num_proc=WORKERS, cache_file_name=str(output / "result.arrow"))
        sync([Path(entry["filename"]) for entry in result.cache_files])
    return cost, comparable(result)


ENGINES = {"Lance `add_columns`": run_lance, "`datasets`": run_datasets, "Ours": run_mapper}


def measure(folder, rows, rounds):
    """Each engine's costs, one a round."""
    in_new_process(write_inputs, folder, rows)
    expected = comparable(row | count_words(row) for row in rows_of(seeded_batches(rows)))
    costs = {run: [] for run in ENGINES.values()}
    for _ in range(rounds):
        for name, run in ENGINES.items():
            (output := folder / "output").mkdir()
            cost, result = in_new_process(run, folder, output)
            if result != expected:
                raise SystemExit(f"{name}: the result differs from a plain loop's")
            costs[run].append(cost)
            shutil.rmtree(output)
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--scratch", help="a folder with 5 GB free")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        costs = measure(Path(name), arguments.rows, arguments.rounds)
    seconds = {run: statistics.median(cost.seconds for cost in costs[run]) for run in costs}
    written = {run: max(cost.bytes_written for cost in costs[run]) for run in costs}
    print_header(f"{arguments.rows:,} rows", *ENGINES)
    print_row("Seconds", *(f"{value:.3f}" for value in seconds.values()))
    print_row("MB written", *(f"{value / 1e6:,.3f}" for value in written.values()))
    ratio = seconds[run_mapper] / seconds[run_lance]
    print(f"\nOurs takes {ratio:.2f} times as long as Lance.")
    misses = []
    if ratio > MAX_TIME_AGAINST_LANCE:
        misses.append(f"at most {MAX_TIME_AGAINST_LANCE} times Lance's time")
    if written[run_mapper] >= MAX_BYTES_WRITTEN:
        misses.append(f"under {MAX_BYTES_WRITTEN / 1e6:g} MB written")
    exit_with(misses)


if __name__ == "__main__":
    os.environ["MAPPER_PROGRESS"] = "0"
    main()
