"""What each byte of text, each file and each column costs, beside pyarrow. Every result is checked."""

import argparse
import csv
import functools
import json
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.json
import pyarrow.parquet as pq

import mapper

from .costs import exit_with, print_header, print_row
from .engines.common import WORKERS

TEXT_ROWS = 205_000
FILES, ROWS_A_FILE = 10_000, 10
NARROW, WIDE, WIDE_ROWS = 1000, 4000, 1000
MAX_TEXT_RATIO, MAX_FILES_RATIO, MAX_COLUMNS_RATIO = 5, 4, 5
_LETTERS = "etaoinshrdlucmfw"


def cpu_seconds():
    """Of this process and its descendants, dead or alive."""
    own = psutil.Process()
    living = sum(sum(child.cpu_times()[:4]) for child in own.children(recursive=True))
    return time.process_time() + sum(own.cpu_times()[2:4]) + living


def timed(clock, call):
    started = clock()
    result = call()
    return clock() - started, result


def least_of(rounds, *measures):
    """They take turns, so that a slow spell of the machine falls on all."""
    return [min(own) for own in zip(*([one() for one in measures] for _ in range(rounds)), strict=True)]


def check(is_right, work):
    if not is_right:
        raise SystemExit(f"{work} gave a wrong result")


def text_table():
    pick = random.Random(0)
    words = ["".join(pick.choices(_LETTERS, k=pick.randint(2, 9))) for _ in range(5000)]
    words += [f"{word}," for word in words[:300]] + [f'"{word}"' for word in words[:40]]
    words += ["café", "naïve", "Köln", "東京", "—"] * 8
    rows = range(TEXT_ROWS)
    return pa.table(
        {
            "id": rows,
            "score": [round(pick.gauss(0, 10), 4) for _ in rows],
            "label": pick.choices(words[:50], k=TEXT_ROWS),
            "title": [" ".join(pick.choices(words, k=4)) for _ in rows],
            "text": [" ".join(pick.choices(words, k=pick.randint(5, 65))) for _ in rows],
        }
    )


def text(folder):
    table = text_table()
    with open(folder / "t.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([table.column_names, *zip(*table.to_pydict().values(), strict=True)])
    with open(folder / "t.jsonl", "w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist())

    def ours(path):
        with tempfile.TemporaryDirectory(dir=folder) as os.environ["MAPPER_CACHE_DIR"]:
            seconds, data = timed(time.process_time, lambda: mapper.load(path))
            check(data.to_arrow().equals(table), path.name)
        return seconds

    def peer(read, options, path):
        # On one thread, which takes less CPU time than the default.
        return timed(time.process_time, lambda: read(path, options(use_threads=False)))[0]

    for name, path, read, options in (
        ("CSV", folder / "t.csv", pa.csv.read_csv, pa.csv.ReadOptions),
        ("JSON Lines", folder / "t.jsonl", pa.json.read_json, pa.json.ReadOptions),
    ):
        seconds = least_of(5, functools.partial(ours, path), functools.partial(peer, read, options, path))
        work = f"First `load` of {path.stat().st_size / 1e6:.0f} MB of {name}, CPU"
        yield work, f"`{read.__name__}`", *seconds, MAX_TEXT_RATIO


def add_one(row):
    return {"next": row["c0"] + 1}


def add_one_to_each(batch):
    return {"next": [value + 1 for value in batch["c0"]]}


def mapped(clock, folder, path, table, *, is_cached, batched=False):
    """The time to load, map and read a row, on a pool that has run another job."""

    def run():
        output = None if is_cached else Path(scratch, "out")
        result = pool.map(add_one_to_each if batched else add_one, path, batched=batched, output=output)
        result[len(result) - 1]
        return result

    with (
        tempfile.TemporaryDirectory(dir=folder) as scratch,
        mapper.Pool(workers=WORKERS, cache_dir=Path(scratch, "cache")) as pool,
    ):
        pool.map(lambda row: None, {"x": range(WORKERS)})
        seconds, result = timed(clock, run)
        check(result.to_arrow().equals(table.append_column("next", pc.add(table["c0"], 1))), path.name)
    return seconds


def files(folder):
    ids = range(FILES * ROWS_A_FILE)
    table = pa.table({"c0": ids, "text": [f"the text of row {number}" for number in ids]})
    (path := folder / "parts").mkdir()
    for number in range(FILES):
        pq.write_table(table.slice(number * ROWS_A_FILE, ROWS_A_FILE), path / f"{number:05}.parquet")
    ours = functools.partial(mapped, time.perf_counter, folder, path, table)
    cached, written, peer = least_of(
        2,
        functools.partial(ours, is_cached=True),
        functools.partial(ours, is_cached=False),
        lambda: timed(time.perf_counter, lambda: pa.dataset.dataset(path).to_table())[0],
    )
    for where, seconds in (("cached", cached), ("`output=`", written)):
        work = f"Load and map {FILES:,} Parquet files of {ROWS_A_FILE} rows, {where}"
        yield work, "`pyarrow.dataset`", seconds, peer, MAX_FILES_RATIO


def columns(folder):
    inputs = []
    for count in (WIDE, NARROW):
        table = pa.table({f"c{number}": np.arange(WIDE_ROWS) + number for number in range(count)})
        with pa.ipc.new_file(path := folder / f"{count}.arrow", table.schema) as writer:
            writer.write(table)
        inputs.append((path, table))
    for batched in (False, True):
        for is_cached in (True, False):
            ours = functools.partial(mapped, cpu_seconds, folder, is_cached=is_cached, batched=batched)
            seconds = least_of(3, *(functools.partial(ours, *one) for one in inputs))
            how = f"{'batched' if batched else 'by row'}, {'cached' if is_cached else '`output=`'}"
            yield f"Map {WIDE:,} columns {how}, CPU", f"{NARROW:,} columns", *seconds, MAX_COLUMNS_RATIO


WORK = {one.__name__: one for one in (text, files, columns)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    names, misses = parser.parse_args().work, []
    os.environ["MAPPER_PROGRESS"] = "0"
    print_header("Work", "Against", "Ours, s", "Theirs, s", "Ratio", "Target")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for work, peer, ours, theirs, target in WORK[name](Path(folder)):
                print_row(work, peer, f"{ours:.2f}", f"{theirs:.2f}", f"{ours / theirs:.1f}", f"≤ {target}")
                misses += [work] * (ours > target * theirs)
    exit_with(misses)


if __name__ == "__main__":
    main()
