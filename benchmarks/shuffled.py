"""One epoch in shuffled batches, as a `DataLoader` fetches them, beside `datasets`. Part of `reading`."""

import itertools
import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import mapper

from .costs import print_header, print_row

ROWS = 100_000
CHARACTERS = 500
TOKENS = (64, 192)
PARTS = 10
BATCH_ROWS = 32
ROUNDS = 3
TURNS = 25
MAX_GROWTH_MB = 100


class Case(NamedTuple):
    data: str
    is_view: bool = False
    """Shuffled by the dataset, and not by the sampler."""
    columns: tuple[str, ...] = ()
    format: str | None = None


CASES = {
    "Text": Case("text"),
    "Text, a shuffled view": Case("text", is_view=True),
    f"Text, {PARTS} results concatenated": Case("parts"),
    "Token lists": Case("tokens"),
    "Token lists, as NumPy": Case("tokens", format="numpy"),
    "Layered: map, filter, map": Case("layered"),
    "Layered, two columns of four": Case("layered", columns=("text", "length")),
}


def status_mb(key):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(key))
    return int(line.split()[1]) * 1024 / 1e6


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def batches_of(data, order):
    return (
        data.__getitems__(order[start : start + BATCH_ROWS]) for start in range(0, len(order), BATCH_ROWS)
    )


def write_inputs(folder):
    """By name, our dataset, and streams of the same rows in the layout of `datasets`."""
    rng = np.random.default_rng(0)
    letters = rng.integers(ord("a"), ord("z") + 1, (ROWS, CHARACTERS), np.uint8)
    text = pa.table({"id": range(ROWS), "text": [row.tobytes().decode() for row in letters]})
    offsets = np.concatenate([[0], rng.integers(*TOKENS, ROWS).cumsum()])
    tokens = pa.ListArray.from_arrays(offsets, rng.integers(0, 50_000, offsets[-1]))
    ours = {
        "text": [mapper.load(text).save(folder / "text")],
        "tokens": [mapper.load({"id": range(ROWS), "tokens": tokens}).save(folder / "tokens")],
        "parts": [mapper.load(text).shard(PARTS, part).save(folder / f"part{part}") for part in range(PARTS)],
    }
    with mapper.Pool(workers=0, cache_dir=folder / "cache") as pool:
        measured = pool.map(lambda row: {"length": len(row["text"])}, ours["text"][0])
        kept = pool.filter(lambda row: row["text"] > "e", measured)
        ours["layered"] = [pool.map(lambda row: {"title": row["text"][:20]}, kept)]
    inputs = {}
    for name, parts in ours.items():
        streams = [str(folder / f"{name}{number}.stream") for number in range(len(parts))]
        for part, path in zip(parts, streams, strict=True):
            table = part.to_arrow().combine_chunks().replace_schema_metadata()
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table, 1000)
        inputs[name] = mapper.concat(parts), streams
    return inputs


def read_in_turns(case, data, pipe):
    """Reads some batches whenever told to. Opening, and making a view, are not counted."""
    options = {}
    if isinstance(data, list):
        import datasets

        data = datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, data)))
        options = {"keep_in_memory": True}
    order = range(len(data)) if case.is_view else np.random.default_rng(0).permutation(len(data))
    order = list(map(int, order))
    data = data.shuffle(seed=0, **options) if case.is_view else data
    data = (data.select_columns(list(case.columns)) if case.columns else data).with_format(case.format)
    reset_peak()
    before, seconds, batches = status_mb("VmRSS"), 0, batches_of(data, order)
    pipe.send("ready")
    while pipe.recv():
        started = time.process_time()
        for _ in itertools.islice(batches, ROWS // BATCH_ROWS // TURNS):
            pass
        seconds += time.process_time() - started
        pipe.send("done")
    growth = status_mb("VmHWM") - before
    rows = [row for batch in batches_of(data, order[:1000]) for row in batch]
    pipe.send(
        (seconds, growth, repr([{name: np.asarray(row[name]).tolist() for name in row} for row in rows]))
    )


def measure(context, case, readers):
    """For each reader: CPU seconds, MB and some rows. They take turns, so that a slow spell of the machine hits all."""
    pipes = []
    for data in readers:
        pipe, other_end = context.Pipe()
        with other_end:
            context.Process(target=read_in_turns, args=(case, data, other_end), daemon=True).start()
        pipe.recv()
        pipes.append(pipe)
    for goes_on in [True] * TURNS + [False]:
        answers = []
        for pipe in pipes:
            pipe.send(goes_on)
            answers.append(pipe.recv())
    return answers


def compare(folder):
    """Prints the table, and returns the targets that were missed."""
    inputs, missed = write_inputs(folder), []
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["datasets", "mapper.api.loading", "mapper.sources.results", __name__])

    print_header(f"Batches of {BATCH_ROWS}", "CPU s", "datasets CPU s", "Ratio", "MB", "datasets MB")
    for name, case in CASES.items():
        rounds = [measure(context, case, inputs[case.data]) for _ in range(ROUNDS)]
        if len({rows for pair in rounds for _, _, rows in pair}) > 1:
            raise SystemExit(f"the readers disagree on {name}")
        seconds, growths = (np.median([[one[n] for one in pair] for pair in rounds], 0) for n in (0, 1))
        ratio = seconds[0] / seconds[1]
        print_row(name, *(f"{one:.2f}" for one in (*seconds, ratio)), *(f"{one:+,.0f}" for one in growths))
        missed += [f"speed of {name!r}"] * bool(ratio >= 1)
        missed += [f"memory of {name!r}"] * bool(growths[0] > MAX_GROWTH_MB)
    return missed
