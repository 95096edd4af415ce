"""Audio in two splits, and a function with a bug: defer its errors, fix it, and keep the finished rows.

Needs `soundfile`.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import soundfile

import mapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--clips", type=int, default=200)
arguments = parser.parse_args()


def make_clip(index):
    """Every tenth is in stereo."""
    tone = 0.5 * np.sin(np.arange(16_000) * (0.05 + index / 1000))
    file = io.BytesIO()
    soundfile.write(file, np.stack([tone, tone], axis=1) if index % 10 == 9 else tone, 16_000, format="FLAC")
    return {"id": index, "flac": file.getvalue()}


def loudness(row):
    samples, _ = soundfile.read(io.BytesIO(row["flac"]))
    return {"rms": np.sqrt(samples @ samples / len(samples)), "fixed": False}  # Wrong for two channels.


def fixed_loudness(row):
    samples, _ = soundfile.read(io.BytesIO(row["flac"]))
    return {"rms": np.sqrt(np.mean(samples**2)), "fixed": True}


clips = mapper.load([make_clip(index) for index in range(arguments.clips)]).train_test_split(seed=0)
with mapper.Pool() as pool:
    options = {"remove_columns": "flac", "output": arguments.output}
    try:
        pool.map(loudness, clips, on_error="defer", if_changed="restart", **options)
    except mapper.MapError as error:
        print(f"{error.path.name}: rows {[failure.row for failure in error.failures]} failed")
    measured = pool.map(fixed_loudness, clips, if_changed="keep", **options)

for name, split in measured.items():
    print(f"{name}: {len(split)} clips, {sum(split['fixed'])} of them by the fixed function")
