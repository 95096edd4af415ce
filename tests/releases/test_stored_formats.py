"""Folders written by each format version, which must open for ever. Never write those beside this file again."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers
from media import clip, picture
from PIL import Image

import mapper
from mapper.cli import main

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))


def outputs_for(x):
    return {
        "number": x / 2 if x > 3 else x,
        "vector": np.arange(x, dtype=np.int16),
        "matrix": np.full((x, 2), x, np.float32),
        "spectrum": np.full((1, 1), x * 1j, np.complex64),
        "image": Image.new("L", (x + 1, 1)),
        "nested": {"words": ["w"] * x},
    }


def described(rows):
    return repr([{**row, "image": row["image"].size} for row in rows])


EXPECTED = [{"x": x, **outputs_for(x), "number": float(outputs_for(x)["number"])} for x in (0, 2, 3, 4, 5)]


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_finished_result_opens(version):
    result = mapper.load(version / "finished")
    assert (described(result), [failure.row for failure in result.failures]) == (described(EXPECTED), [1])
    assert main(["verify", str(version / "finished")]) == 0


@pytest.mark.filterwarnings("ignore:1 row failed")
@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize(("state", "left"), [("finished", []), ("unfinished", [4, 5])])
def test_a_stored_job_is_recognised_and_goes_on(version, state, left, pool, calls, tmp_path):
    def fn(row):
        calls.add(row["x"])
        return outputs_for(row["x"])

    folder = shutil.copytree(version / state, tmp_path / "out")
    result = pool.map(fn, numbers(6), version="1", on_error="skip", output=folder)
    assert (described(result), sorted(calls.seen())) == (described(EXPECTED), left)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_an_unfinished_job_is_read_and_only_a_skipped_row_is_tried_again(version, pool, calls, tmp_path):
    def fn(row):
        calls.add(row["x"])
        return outputs_for(row["x"])

    assert mapper.load(version / "unfinished", partial=True)["x"] == [0, 2, 3]
    folder = shutil.copytree(version / "finished", tmp_path / "out")
    result = pool.map(fn, numbers(6), version="1", on_error="skip", retry_failed=True, output=folder)
    assert (result["nested"], calls.seen()) == ([{"words": ["w"] * x} for x in range(6)], [1])


def test_media_as_the_format_spells_them(tmp_path):
    """A reference holds an absolute path and a time, so no stored folder can stand for it."""
    image, sound = picture(tmp_path / "a.png", 7), clip()
    (packed := tmp_path / "a b.tar").write_bytes(b"..." + sound)
    versions = [f"{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in (image, packed)]
    whole = f"{image}\0{versions[0]}"
    part = f"a.wav\0{versions[1]}\0{tmp_path}/a%20b.tar\x003\0{len(sound)}"

    def column(tag, value, path):
        return pa.array(
            [{"path": path}],
            pa.struct([pa.field("bytes", pa.binary(), metadata={tag: value}), ("path", pa.string())]),
        )

    columns = (
        column("mapper.image", "1", whole),
        column("mapper.audio", "[4000, true]", part),
        column("mapper.file", "1", part),
    )
    [row] = mapper.load(pa.table(columns, ["image", "audio", "file"]))
    assert (row["image"].width, len(row["audio"]["array"]), row["audio"]["path"], row["file"]) == (
        7,
        400,
        "a.wav",
        sound,
    )
