"""Decode base64 MP3 clips into arrays, which are some thirty times as large, in flat memory.

Needs `soundfile`. The clips are made here: tones of different pitch and length.
"""

import argparse
import base64
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

import mapper

SAMPLING_RATE = 16_000

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--clips", type=int, default=500)
arguments = parser.parse_args()


def make_clip(index):
    time = np.arange((1 + index % 5) * SAMPLING_RATE) / SAMPLING_RATE
    file = io.BytesIO()
    soundfile.write(file, 0.5 * np.sin(2 * np.pi * (220 + index) * time), SAMPLING_RATE, format="MP3")
    return base64.b64encode(file.getvalue()).decode()


def decode(row):
    array, sampling_rate = soundfile.read(io.BytesIO(base64.b64decode(row["mp3"])))
    return {"audio": {"sampling_rate": sampling_rate, "array": array}, "duration": len(array) / sampling_rate}


clips = arguments.folder / "clips.parquet"
if not clips.exists():
    arguments.folder.mkdir(parents=True, exist_ok=True)
    ids = range(arguments.clips)
    pq.write_table(pa.table({"id": ids, "mp3": [make_clip(index) for index in ids]}), clips)

with mapper.Pool() as pool:
    decoded = pool.map(decode, clips, remove_columns="mp3", output=arguments.folder / "decoded")

print(decoded)
print(f"{sum(decoded['duration']):,.0f} seconds of audio")
