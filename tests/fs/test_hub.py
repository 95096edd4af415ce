"""`hf://`, with the real client against a server on loopback. It reads its variables on import: hence scripts."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media import picture, tar
from web_server import TOKEN

pytestmark = pytest.mark.cluster

CARD = b"""---
configs:
- {config_name: en, default: true, data_files: [{split: train, path: en/train-*}, {split: test, path: en/test-*}]}
- {config_name: de, data_files: de/*.jsonl}
- {config_name: pets, data_dir: pets}
- {config_name: shards, data_files: "*.tar"}
---
"""
PRELUDE = """
import json, mapper
SET = "hf://datasets/org/set"
def say(*values): print(json.dumps(values, default=list))
"""


def parquet(*values):
    pq.write_table(pa.table({"x": values}), buffer := io.BytesIO())
    return buffer.getvalue()


FILES = {
    "README.md": CARD,
    "weights.bin": b"large",
    "en/train-00000-of-00002.parquet": parquet(1, 2),
    "en/train-00001-of-00002.parquet": parquet(3, 4),
    "en/test-00000-of-00001.parquet": parquet(5),
    "de/a.jsonl": b'{"x": 6}',
    "pets/cat/a b.png": picture(None, 7),
    "pets/dog/b.png": picture(None, 8),
    "a.tar": tar(None, [("a.png", picture(None, 9))]),
}


@pytest.fixture
def run(scripts, site):
    def run(code, **variables):
        environment = {
            "HF_ENDPOINT": site.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(scripts.folder / "hf"),
            **variables,
        }
        done = scripts.run(PRELUDE + code, env=environment)
        assert TOKEN not in done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    return run


def test_only_what_is_used_is_fetched_once_and_then_serves_offline(run, site, tmp_path):
    site.commit(FILES)
    code = """
say(mapper.load(SET, split="train[25%:]").map(lambda row: {"y": -row["x"]}, output="out")["y"])
pets = mapper.load(SET, name="pets")
say(pets.features["label"].names, pets.select([0]).map(lambda row: {"width": row["image"].width})["width"])
say(mapper.load(SET, name="de")["x"], mapper.load(SET + "/de/a.jsonl")["x"])
say(mapper.load(SET, name="shards")[0]["png"].width)
"""
    expected = [[[-2, -3, -4]], [["cat", "dog"], [7]], [[6], [6]], [9]]
    assert run(code) == expected
    assert site.take_downloads() == sorted(
        set(FILES) - {"weights.bin", "en/test-00000-of-00001.parquet", "pets/dog/b.png"}
    )
    assert len(list(tmp_path.glob("hf/hub/datasets--org--set/snapshots/*/en/*.parquet"))) == 2
    missing = "try: mapper.load(SET, split='test')\nexcept mapper.InputError as error: say(str(error))"
    *offline, [refusal] = run(code + missing, HF_HUB_OFFLINE="1")
    assert (offline, site.log) == (expected, [])
    assert "test-00000-of-00001.parquet: it is not in the Hub's cache, and offline" in refusal
    assert [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ] == []


def test_the_revision_is_part_of_the_identity_and_what_is_refused_is_said(run, site, tmp_path):
    first = site.commit({"data/train-00000-of-00001.parquet": parquet(1)}, "refs/pr/1")
    site.commit({"data/train-00000-of-00001.parquet": parquet(2)})
    printed = run(f"""
import os
def attempt(address, **options):
    try: say(mapper.load(address).map(lambda row: None, num_proc=0, **options)["x"])
    except mapper.MapperError as error: say(str(error))
attempt(SET + "@refs/pr/1", output="out")
attempt(SET + "@{first}/data/*.parquet", output="out")
attempt(SET, output="out")
attempt(SET)
attempt(SET + "@v9")
attempt(SET + "/data/none.parquet")
attempt("hf://org/set")
attempt(SET, output=SET)
os.environ["HF_TOKEN"] += "x"
attempt(SET)
""")
    assert (printed[:2], printed[3]) == ([[[1]]] * 2, [[2]])
    causes = [
        "the input differs",
        None,
        "Revision Not Found",
        "no file or folder",
        "must read",
        "only be read",
        "HF_TOKEN",
    ]
    for [said], cause in zip(printed[2:], causes, strict=True):
        assert cause is None or cause in said, said
    assert f"org/set@{first}/data" in (tmp_path / "out/_manifest.json").read_text()
