"""What a file's name says: its format, its split, and its place in order."""

import os
import re

TEXT_FORMATS = ("csv", "tsv", "json", "jsonl")
FILE_FORMATS = ("arrow", "parquet", *TEXT_FORMATS)

_COMPRESSION = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip)$")
_FORMATS = {
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    ".csv": "csv",
    ".json": "json",
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_GENERIC_STEMS = ("data", "part", "shard", "chunk", "file")


def format_by_name(path: str) -> str | None:
    return _FORMATS.get(os.path.splitext(_COMPRESSION.sub("", path.lower()))[1])


def usual_split_name(name: str) -> str:
    return _SPLITS.get(name.lower(), name)


def split_by_name(path: str) -> str | None:
    name = os.path.basename(path)
    if (shard := _HUB_SHARD.match(name)) and shard[1] not in _GENERIC_STEMS:
        return shard[1]
    found = {_SPLITS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLITS}
    return found.pop() if len(found) == 1 else None


def natural_order(path: str) -> tuple[list[int | str], str]:
    """`part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path
