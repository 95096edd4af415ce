"""The same folders, tars, configs and split strings, loaded by `datasets` and by us."""

import io
import json
import random

import datasets
import huggingface_hub.constants
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media import clip, picture, pictures, tar
from PIL import Image

import mapper


@pytest.fixture
def theirs(tmp_path, monkeypatch):
    for module, name in ((datasets.config, "HF_HUB_OFFLINE"), (huggingface_hub.constants, "HF_HUB_OFFLINE")):
        monkeypatch.setattr(module, name, True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    return lambda folder, *name, **options: datasets.load_dataset(
        str(folder), *name, cache_dir=str(tmp_path / "theirs"), **options
    )


def plain(value):
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    return value.tolist() if isinstance(value, np.ndarray) else value


def check_same(ours, theirs):
    """We keep the metadata's own `file_name`, and have no `__url__`."""
    assert list(map(str, sorted(theirs))) == sorted(ours)
    for split, one in ours.items():
        names = [name for name in theirs[split].column_names if name != "__url__"]
        assert sorted(names) == sorted(name for name in one.column_names if not name.endswith("file_name"))
        for name in names:
            assert list(map(plain, one[name])) == list(map(plain, theirs[split][name])), name
        if "label" in names:
            assert one.features["label"].names == theirs[split].features["label"].names


@pytest.mark.parametrize(
    "names",
    [
        "10.png 2.png B.JPG a.png",
        "dog/1.png cat/10.png cat/2.png Zebra/3.png cat-x/4.png",
        "train/a/1.png train/b/2.png test/b/3.png test/c/4.png validation/a/5.png",
        "data/train/x/a/1.png data/train/y/b/2.png data/test/x/a/3.png",
        "train-1.png train-2.png test-3.png",
    ],
)
def test_image_folders(theirs, tmp_path, names):
    folder = pictures(tmp_path / "set", *names.split())
    (folder / ".DS_Store").touch()
    check_same(mapper.load_splits(folder), theirs(folder))


def test_metadata(theirs, tmp_path):
    folder = pictures(
        tmp_path / "set", *(f"{split}/{name}.png" for split in ("train", "test") for name in ("a", "x/b"))
    )
    rows = [
        {"file_name": "x/b.png", "mask_file_name": "a.png", "n": [1]},
        {"file_name": "a.png", "mask_file_name": "a.png", "n": []},
    ]
    for split in ("train", "test"):
        (folder / split / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    check_same(mapper.load_splits(folder), theirs(folder))


def test_audio_folders(theirs, tmp_path, monkeypatch):
    # To encode or decode audio it wants torchcodec, so only the files and their labels are compared.
    monkeypatch.setattr(datasets.Audio, "encode_example", lambda _, path: {"bytes": None, "path": path})
    for name in ("train/yes/1.wav", "train/no/2.flac", "train/no/10.ogg", "test/yes/3.mp3"):
        clip(tmp_path / "set" / name, format=name.rpartition(".")[2])
    ours, expected = mapper.load_splits(tmp_path / "set"), theirs(tmp_path / "set")
    for split in ("train", "test"):
        rows = [(row["audio"]["path"], row["label"]) for row in expected[split].data.table.to_pylist()]
        assert [(row["audio"]["path"], row["label"]) for row in ours[split]] == rows


def test_tars(theirs, tmp_path):
    def members(key):
        np.save(array := io.BytesIO(), np.arange(key))
        values = {
            "jpg": picture(None, key, "JPEG"),
            "seg.png": picture(None, key),
            "cls": b"%d" % key,
            "txt": b"a\n",
        }
        values |= {
            "json": json.dumps({"n": key, "tags": ["a"]}).encode(),
            "npy": array.getvalue(),
            "bin": b"\0",
        }
        return [(f"./dir.x/{key}.{name}", data) for name, data in values.items()]

    for name, keys in {"train-0": (1, 2), "train-1": (3,), "test-0": (4,)}.items():
        tar(tmp_path / f"set/{name}.tar", [one for key in keys for one in members(key)])
    check_same(mapper.load_splits(tmp_path / "set"), theirs(tmp_path / "set"))


def test_text(theirs, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.txt").write_bytes("a\n\n b \r\nc\rd\x0ce\u2028é".encode())
    (tmp_path / "set/test.txt").write_bytes(b"\n")
    check_same(mapper.load_splits(tmp_path / "set"), theirs(tmp_path / "set"))


CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: data/en/train-*}
  - {split: extra, path: [data/en/more.parquet, data/de/test.parquet]}
- {config_name: de, data_dir: data/de}
- {config_name: both, data_files: "data/*/train*.parquet"}
---
"""


@pytest.fixture
def repository(tmp_path):
    files = {"en/train-0": 130, "en/train-1": 107, "en/more": 3, "de/train": 5, "de/test": 7}
    for name, count in files.items():
        (path := tmp_path / f"repo/data/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"id": [f"{name} {row}" for row in range(count)]}), path)
    (tmp_path / "repo/README.md").write_text(CARD)
    return tmp_path / "repo"


@pytest.mark.parametrize("name", [None, "de", "both"])
def test_configs(theirs, repository, name):
    check_same(mapper.load_splits(repository, name=name), theirs(repository, name))


def test_split_strings(theirs, repository):
    chance = random.Random(0)

    def bounds(limit, unit):
        low, high = sorted(chance.randint(0, limit) for _ in "ab")
        forms = [(low, high), ("", high), (low, ""), (low - limit - 1, ""), ("", high - limit - 1)]
        return ":".join(f"{one}{unit}" if one != "" else "" for one in chance.choice(forms))

    splits = [
        "all",
        "extra+train",
        "train[:50%](pct1_dropremainder)",
        "extra[:25%]+extra[-25%:]",
        "train[1_0:999]",
    ]
    splits += [f"train[{bounds(*chance.choice([(99, '%'), (230, '')]))}]" for _ in range(20)]
    for split, expected in zip(splits, theirs(repository, split=splits), strict=True):
        assert mapper.load(repository, name="en", split=split)["id"] == list(expected["id"]), split
    for split, cause in {
        "train[:101%]": "-100 to 100",
        "train[1]": "write it as",
        "tarin[:1]": "Did you mean",
    }.items():
        with pytest.raises(mapper.MapperError, match=cause):
            mapper.load(repository, name="en", split=split)
