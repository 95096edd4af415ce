"""The workloads: seeded inputs, and the function that maps each."""

import base64
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import soundfile

from . import functions

CLOUD_POINTS = 30_000
DISTINCT_CLIPS = 50
SAMPLING_RATE = 16_000


@dataclass(frozen=True)
class Workload:
    name: str
    rows: int
    make_input: Callable[[int], Iterator[pa.RecordBatch]]
    fn: Callable
    reads: tuple[str, ...]
    returns: dict[str, pa.DataType]
    """Known to the floor, and to the check of each result. No other engine is told."""
    batched: bool = False


def _spans(rows, size):
    return (range(start, min(start + size, rows)) for start in range(0, rows, size))


def _texts(rows):
    generator = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = pa.array(["".join(generator.choice(letters, generator.integers(2, 9))) for _ in range(5000)])
    for ids in _spans(rows, 1000):
        offsets = np.cumsum([0, *generator.integers(20, 91, len(ids))])
        sentences = pa.ListArray.from_arrays(offsets, words.take(generator.integers(0, 5000, offsets[-1])))
        yield pa.record_batch({"id": ids, "text": pc.binary_join(sentences, " ")})


def _clouds(rows):
    generator = np.random.default_rng(0)
    for ids in _spans(rows, 4):
        columns = {
            name: pa.FixedShapeTensorArray.from_numpy_ndarray(
                generator.random((len(ids), CLOUD_POINTS, width), np.float32)
            )
            for name, width in functions.CLOUD_WIDTHS.items()
        }
        yield pa.record_batch({"id": ids, **columns})


def _clips(rows):
    generator = np.random.default_rng(0)
    clips = []
    for _ in range(DISTINCT_CLIPS):
        time = np.arange(int(generator.uniform(4, 6) * SAMPLING_RATE)) / SAMPLING_RATE
        signal = 0.4 * np.sin(2 * np.pi * generator.uniform(100, 900) * time) + generator.normal(
            0, 0.02, len(time)
        )
        file = io.BytesIO()
        soundfile.write(file, signal, SAMPLING_RATE, format="MP3")
        clips.append(base64.b64encode(file.getvalue()).decode())
    for ids in _spans(rows, 100):
        yield pa.record_batch({"id": ids, "mp3": [clips[index % DISTINCT_CLIPS] for index in ids]})


def _costs(rows):
    for ids in _spans(rows, 1000):
        yield pa.record_batch(
            {"id": ids, "cost": [60_000 if 4 * index >= 3 * rows else 2000 for index in ids]}
        )


_COUNT = {"n_words": pa.int64()}
_CLOUDS = {
    name: pa.fixed_shape_tensor(pa.float32(), [CLOUD_POINTS, width])
    for name, width in functions.CLOUD_WIDTHS.items()
}
_AUDIO = {
    "audio": pa.struct({"sampling_rate": pa.int64(), "array": pa.list_(pa.float64())}),
    "duration": pa.float64(),
}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("rows", 1_000_000, _texts, functions.count_words, ("text",), _COUNT),
        Workload(
            "tokens",
            300_000,
            _texts,
            functions.tokenize,
            ("text",),
            {"ids": pa.list_(pa.int64())},
            batched=True,
        ),
        Workload("tensors", 300, _clouds, functions.normalize, tuple(_CLOUDS), _CLOUDS),
        Workload("audio", 2000, _clips, functions.decode, ("mp3",), _AUDIO),
        Workload("skew", 8000, _costs, functions.spin, ("cost",), {"total": pa.int64()}),
        Workload("tiny", 1000, _texts, functions.count_words, ("text",), _COUNT),
    )
}
