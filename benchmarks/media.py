"""Open a large folder of images, and decode images and audio, beside a floor, `datasets` and Daft.

Each run has a process and a cache of its own. Imports are off the clock; listing, indexing and a cold pool are on it.
"""

import argparse
import io
import os
import shutil
import statistics
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from PIL import Image

from . import media_engines as engines
from .costs import exit_with, in_new_process, print_header, print_row
from .engines.common import sync

SMALL_IMAGES, PHOTOS, CLIPS = 100_000, 6000, 2000
CLASSES, TARS, DISTINCT = 100, 8, 64
ROUNDS = 3
MIN_OPENING_SPEED_UP = 10
MAX_TIME_AGAINST_FLOOR = 1.15
MAX_MEAN_DIFFERENCE = 1.0
"""Of a pixel, for Daft's own decoder and filter. Every other engine must give the very same values."""

ENGINES = {
    "Floor": engines.floor,
    "Ours": engines.ours,
    "`datasets`": engines.hugging_face,
    "Daft, function": engines.daft_with_function,
    "Daft, expressions": engines.daft_with_expressions,
}


def photo(generator, size):
    """Smooth with some grain, so that it compresses about as a photograph does."""
    coarse = Image.fromarray(generator.integers(0, 256, (12, 16, 3), np.uint8)).resize(size)
    pixels = np.asarray(coarse) + generator.normal(0, 10, (*size[::-1], 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), "JPEG", quality=90)
    return buffer.getvalue()


def recording(generator):
    frames = int(44_100 * generator.uniform(2, 10))
    samples = 0.3 * np.sin(np.arange(frames) * generator.uniform(0.01, 0.2)) + generator.normal(
        0, 0.01, frames
    )
    soundfile.write(buffer := io.BytesIO(), samples, 44_100, format="FLAC")
    return buffer.getvalue()


def write_folder(folder, count, ending, contents):
    for number in range(count):
        path = folder / f"class{number % CLASSES:03}/{number:06}.{ending}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents[number % len(contents)])


def write_inputs(folder, scale):
    generator = np.random.default_rng(0)
    write_folder(folder / "small", int(SMALL_IMAGES * scale), "jpg", [photo(generator, (32, 32))])
    write_folder(
        folder / "jpegs", int(PHOTOS * scale), "jpg", [photo(generator, (500, 375)) for _ in range(DISTINCT)]
    )
    write_folder(folder / "flac", int(CLIPS * scale), "flac", [recording(generator) for _ in range(DISTINCT)])
    (folder / "tars").mkdir()
    for number, paths in enumerate(np.array_split(engines.files_of(folder / "jpegs"), TARS)):
        with tarfile.open(folder / f"tars/{number}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in paths:
                tar.add(path, path.name)
    sync(engines.files_of(folder / "tars"))
    os.sync()


def open_ours(source, cache):
    os.environ["MAPPER_CACHE_DIR"] = str(cache)
    from mapper import load

    started = time.perf_counter()
    data = load(source)
    return time.perf_counter() - started, list(data["label"])


def open_theirs(source, cache):
    import datasets

    datasets.disable_progress_bars()
    started = time.perf_counter()
    data = datasets.load_dataset("imagefolder", data_dir=str(source), split="train", cache_dir=str(cache))
    return time.perf_counter() - started, data.data["label"].to_pylist()


def timed(engine, workload, source, output):
    os.environ["MAPPER_CACHE_DIR"] = str(output / "cache")
    run = engine()
    started = time.perf_counter()
    paths = run(workload, source, output)
    return time.perf_counter() - started, paths


def sums_in(paths, dtype):
    """Of each row's values, in sorted order: Daft does not keep that of the rows."""
    sums = []
    for path in paths:
        if path.suffix == ".parquet":
            batches = pq.ParquetFile(path).iter_batches(engines.FLOOR_BATCH_ROWS)
        elif (file := pa.memory_map(str(path))).read_at(6, 0) == b"ARROW1":
            batches = pa.ipc.open_file(file).read_all().to_batches()
        else:
            batches = pa.ipc.open_stream(file)
        for column in (getattr(batch["out"], "storage", batch["out"]) for batch in batches):
            for value in column.field("data") if pa.types.is_struct(column.type) else column:
                is_bytes = isinstance(value, pa.BinaryScalar)
                values = np.frombuffer(value.as_buffer(), dtype) if is_bytes else value.values.to_numpy()
                sums.append((len(values), float(np.abs(values).sum(dtype=np.float64))))
    return np.array(sorted(sums))


def measure_opening(folder, rounds):
    seconds, labels = {open_ours: [], open_theirs: []}, []
    for run in list(seconds) * rounds:
        took, found = in_new_process(run, folder / "small", folder / "output")
        seconds[run].append(took)
        labels.append(found)
        shutil.rmtree(folder / "output")
    if any(found != labels[0] for found in labels):
        raise SystemExit("the two libraries give different labels")
    return len(labels[0]), *map(statistics.median, seconds.values())


def measure_decoding(folder, workload, rounds, has_peers):
    names = [name for name in ENGINES if workload != "flac" or name != "Daft, expressions"][
        : None if has_peers else 2
    ]
    seconds, expected = {name: [] for name in names}, None
    for name in names * rounds:
        (output := folder / "output").mkdir()
        took, paths = in_new_process(timed, ENGINES[name], workload, folder / workload, output)
        found = sums_in(paths, np.float32 if workload == "flac" else np.uint8)
        expected = found if expected is None else expected
        allowed = MAX_MEAN_DIFFERENCE * expected[0, 0] * (name == "Daft, expressions")
        if found.shape != expected.shape or np.abs(found - expected).max() > allowed:
            raise SystemExit(f"{name}, {workload}: the result differs from the floor's")
        seconds[name].append(took)
        shutil.rmtree(output)
    return {name: statistics.median(taken) for name, taken in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="only decode, beside the floor"
    )
    parser.add_argument("--scratch", help="a folder with 5 GB free")
    arguments, misses = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as name:
        write_inputs(folder := Path(name), arguments.scale)
        if arguments.peers:
            count, ours, theirs = measure_opening(folder, arguments.rounds)
            print(
                f"Opening {count:,} images: ours {ours:.2f} s, `datasets` {theirs:.2f} s, {theirs / ours:.1f} times.\n"
            )
            misses += [f"opening {MIN_OPENING_SPEED_UP} times as fast"] * (
                theirs < MIN_OPENING_SPEED_UP * ours
            )
        print_header("Seconds", *ENGINES, "Ours / floor")
        for workload in ("jpegs", "tars", "flac"):
            seconds = measure_decoding(folder, workload, arguments.rounds, arguments.peers)
            ratio = seconds["Ours"] / seconds["Floor"]
            cells = (f"{seconds[name]:.2f}" if name in seconds else "" for name in ENGINES)
            print_row(f"`{workload}`", *cells, f"{ratio:.2f}")
            misses += [f"{workload}: at most {MAX_TIME_AGAINST_FLOOR} times the floor"] * (
                ratio > MAX_TIME_AGAINST_FLOOR
            )
            misses += [
                f"{workload}: ahead of {name}"
                for name in list(seconds)[2:]
                if seconds[name] < seconds["Ours"]
            ]
    exit_with(misses)


if __name__ == "__main__":
    os.environ.update(MAPPER_PROGRESS="0", HF_HUB_OFFLINE="1", DAFT_PROGRESS_BAR="0")
    main()
