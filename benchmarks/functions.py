"""The user's side of each workload. Every engine calls these same functions."""

import base64
import io
import zlib

import soundfile

TOKENS_A_ROW = 128
CLOUD_WIDTHS = {"points": 3, "normals": 3, "features": 6}


def count_words(row):
    return {"n_words": len(row["text"].split())}


def tokenize(batch):
    starts = (zlib.crc32(text.encode()) % 30_000 for text in batch["text"])
    return {"ids": [list(range(start, start + TOKENS_A_ROW)) for start in starts]}


def normalize(row):
    return {name: (row[name] - 0.5) / 0.25 for name in CLOUD_WIDTHS}


def decode(row):
    array, sampling_rate = soundfile.read(io.BytesIO(base64.b64decode(row["mp3"])))
    return {"audio": {"sampling_rate": sampling_rate, "array": array}, "duration": len(array) / sampling_rate}


def spin(row):
    total = 0
    for step in range(row["cost"]):
        total += step * step % 7
    return {"total": total}


def double_id(row):
    return {"double": 2 * row["id"]}
