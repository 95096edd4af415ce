"""Time and plain RSS of reading, beside `datasets`. Each figure comes from a process of its own.

`--gigabytes 1 --work slices batches` takes under three minutes.
"""

import argparse
import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa

import mapper

from . import shuffled
from .engines.common import write_batches
from .shuffled import batches_of, reset_peak, status_mb
from .workloads import WORKLOADS

ROWS_A_GIGABYTE = 1_000_000
TEXT_REPEATS = 3
PARTS = 40
RANDOM_ROWS = 50_000
SIMULATED_SHARDS = (10_000, 100_000)
MAX_GROWTH_MB = {"open": 30, "slices": 150, "random": 150, "batches": 150, "rows": 150}


def _opener(reader, folder):
    if reader == "datasets":
        import datasets

        return lambda: datasets.concatenate_datasets(
            [datasets.Dataset.from_file(str(path)) for path in sorted(folder.glob("*.stream"))]
        )
    load, concat = mapper.load, mapper.concat
    pattern = {"results": "*.result", "HF files": "*.stream", "simulated": "simulated"}[reader]
    return lambda: concat([load(path) for path in sorted(folder.glob(pattern))])


def _read(data, work):
    """Returns a sum of what was read, which must be the same for every reader."""
    if work == "slices":
        batches = (data[start : start + 1000] for start in range(0, len(data), 1000))
        return sum(sum(batch["id"]) + sum(map(len, batch["text"])) for batch in batches)
    if work in ("random", "batches"):
        order = random.Random(0).choices(range(len(data)), k=RANDOM_ROWS)
        batches = batches_of(data, order)
        rows = map(data.__getitem__, order) if work == "random" else itertools.chain.from_iterable(batches)
    else:
        rows = data if work == "rows" else [data[len(data) - 1]]
    return sum(row["id"] + len(row["text"]) for row in rows)


def measure_here(reader, work, folder):
    open_data = _opener(reader, Path(folder))
    reset_peak()
    before, started = status_mb("VmRSS"), time.perf_counter()
    data = open_data()  # Always timed: one reader does at opening what another does on first touch.
    total = len(data) if work == "open" else _read(data, work)
    print(json.dumps([time.perf_counter() - started, status_mb("VmHWM") - before, total]))


def _warm(reader, folder):
    """Both copies of a large input do not fit in the page cache, and no reader should wait for the disk."""
    block = bytearray(1 << 24)
    for path in Path(folder).glob("*.result/*" if reader == "results" else "*.stream"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def measure(reader, work, folder):
    _warm(reader, folder)
    command = [sys.executable, "-m", __spec__.name, "--one", reader, work, folder]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def write_inputs(folder, gigabytes):
    """Rows of an id and about 1 kB of text, in 40 parts: as streams in `datasets`' layout, and as results."""
    rows = gigabytes * ROWS_A_GIGABYTE // PARTS
    texts = [
        pa.array([text * TEXT_REPEATS for text in batch["text"].to_pylist()])
        for batch in WORKLOADS["rows"].make_input(20_000)
    ]
    with mapper.Pool(workers=0, cache_dir=folder / "cache", progress=False) as pool:
        for part in range(PARTS):
            starts = range(part * rows, (part + 1) * rows, 1000)
            batches = (
                pa.record_batch({"id": range(start, start + 1000), "text": texts[start // 1000 % 20]})
                for start in starts
            )
            write_batches(batches, path := folder / f"{part:02}.stream", pa.ipc.new_stream)
            pool.map(
                lambda table: None, path, batched=True, format="arrow", output=path.with_suffix(".result")
            )


def simulate_shards(folder, count):
    """One real shard, listed many times. Only the last entry, which is read, has a file."""
    result = mapper.load([{"id": 0, "text": ""}]).save(folder / "simulated").path
    manifest = json.loads((result / "_manifest.json").read_text())
    [segment] = manifest["segments"]
    [part] = segment["parts"]
    names = [f"{row:020}-{row:012x}.arrow" for row in range(count)]
    manifest["segments"] = [
        {**segment, "start": row, "stop": row + 1, "parts": [{**part, "path": name}]}
        for row, name in enumerate(names)
    ]
    manifest["job"]["input"]["rows"] = count
    os.rename(result / part["path"], result / names[-1])
    return (result / "_manifest.json").write_text(json.dumps(manifest))


def compare(folder, work, repeats):
    """Prints a row of the table, and returns the targets that were missed."""
    readers = ("results", "HF files", "datasets")
    runs = [{reader: measure(reader, work, folder) for reader in readers} for _ in range(repeats)]
    if len({figures[2] for run in runs for figures in run.values()}) > 1:
        raise SystemExit(f"the readers disagree on {work}: {runs}")
    seconds = {reader: statistics.median(run[reader][0] for run in runs) for reader in readers}
    growth = {reader: max(run[reader][1] for run in runs) for reader in readers}
    cells = [f"{value:.2f}" for value in seconds.values()] + [f"{value:+,.0f}" for value in growth.values()]
    print(work, "|", " | ".join(cells), "|", flush=True)
    ours = readers[:1] if work == "open" else readers[:2]
    missed = [f"memory of {work} from {reader}" for reader in ours if growth[reader] > MAX_GROWTH_MB[work]]
    return missed + [
        f"speed of {work} from {reader}" for reader in ours if seconds[reader] > seconds["datasets"]
    ]


def main(arguments):
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        missed = shuffled.compare(Path(folder))
    print("\n| GB | Work | results s | HF files s | datasets s | results MB | HF files MB | datasets MB |")
    print("|---" * 8 + "|")
    for gigabytes in arguments.gigabytes:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            write_inputs(Path(folder), gigabytes)
            for work in arguments.work:
                print(f"| {gigabytes} | ", end="")
                missed += [f"{what} at {gigabytes} GB" for what in compare(folder, work, arguments.repeats)]
    print("\n| Shards | Manifest MB | Open and read a row, s | RSS MB |\n|---|---|---|---|")
    for count in SIMULATED_SHARDS:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            size = simulate_shards(Path(folder), count)
            seconds, growth, _ = sorted(measure("simulated", "one row", folder) for _ in range(3))[1]
            print(f"| {count:,} | {size / 1e6:.1f} | {seconds:.2f} | {growth:+,.0f} |")
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    os.environ["MAPPER_PROGRESS"] = "0"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=int, nargs="*", default=[1, 10])
    parser.add_argument("--work", nargs="+", choices=MAX_GROWTH_MB, default=list(MAX_GROWTH_MB))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scratch", help="a folder with 25 GB free")
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    measure_here(*parsed.one) if parsed.one else main(parsed)
