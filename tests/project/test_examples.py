"""The examples, at a small size, against the same work done plainly."""

import base64
import io
import re
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY

import mapper

EXAMPLES = REPOSITORY / "examples"


@pytest.mark.slow
def test_tokenize_text(scripts, tmp_path):
    from tokenizers import Tokenizer

    scripts.python(EXAMPLES / "tokenize_text.py", "out", "--files", 40)
    result, tokenizer = (
        mapper.load(tmp_path / "out"),
        Tokenizer.from_pretrained("google-bert/bert-base-uncased"),
    )
    assert (len(result), result.column_names) == (40, ["path", "input_ids"])
    for row in (result[0], result[39]):
        text = Path(sysconfig.get_path("stdlib"), row["path"]).read_text()
        assert row["input_ids"] == tokenizer.encode(text).ids


def test_decode_audio(scripts, tmp_path):
    import soundfile

    scripts.python(EXAMPLES / "decode_audio.py", "audio", "--clips", 10)
    clips, decoded = mapper.load(tmp_path / "audio/clips.parquet"), mapper.load(tmp_path / "audio/decoded")
    assert decoded["duration"] == [1, 2, 3, 4, 5] * 2
    for clip, row in zip(clips, decoded, strict=True):
        array, rate = soundfile.read(io.BytesIO(base64.b64decode(clip["mp3"])))
        assert (row["audio"]["sampling_rate"], row["audio"]["array"].dtype) == (rate, np.float64)
        assert np.array_equal(row["audio"]["array"], array)
    assert decoded.to_arrow().nbytes > 10 * clips.to_arrow().nbytes


@pytest.mark.torch
@pytest.mark.slow
def test_normalize_point_clouds(scripts, tmp_path):
    scripts.python(EXAMPLES / "normalize_point_clouds.py", "clouds", "--rows", 6, "--points", 500)
    raw, halved = (mapper.load(tmp_path / "clouds" / name) for name in ("raw", "halved"))
    (tmp_path / "clouds/raw").chmod(0o755)
    for before, after in zip(raw, halved, strict=True):
        assert (after["features"].dtype, after["features"].shape) == (np.float32, (500, 6))
        assert all(
            np.array_equal(after[name], (before[name] - 5) / 2 / 2)
            for name in ("points", "normals", "features")
        )


@pytest.mark.slow
def test_point_cloud_statistics(scripts):
    runs = [
        scripts.python(EXAMPLES / "point_cloud_statistics.py", "clouds", "--points", 200) for _ in range(2)
    ]
    assert "moments: going on from 16 finished rows" in runs[1].stderr
    points = np.asarray(mapper.load(runs[1].stdout.splitlines()[1])["points"])
    assert points.shape == (32, 200, 3)
    assert np.allclose([points.mean(axis=(0, 1)), points.std(axis=(0, 1))], [[0] * 3, [1] * 3], atol=1e-4)


@pytest.mark.torch
@pytest.mark.slow
def test_pack_text(scripts):
    kept, files, blocks, tokens = map(
        int, re.findall(r"\d+", scripts.python(EXAMPLES / "pack_text.py", "--files", 12).stdout)
    )
    sizes = [len(path.read_text()) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:12]]
    assert (kept, files, tokens) == (sum(size > 2000 for size in sizes), 12, 512 * blocks)
    assert blocks > 20


@pytest.mark.torch
@pytest.mark.slow
def test_embed_text(scripts):
    shape, closest = scripts.python(EXAMPLES / "embed_text.py").stdout.splitlines()
    assert (shape, "kitten" in closest) == ("float32 (4, 384)", True)


def test_resize_images(scripts):
    first, *failed = scripts.python(EXAMPLES / "resize_images.py", "--images", 14).stdout.splitlines()
    assert (first, [line.split(": ")[:2] for line in failed]) == (
        "12 images of size (64, 64)",
        [["3.jpg", "OSError"], ["10.jpg", "OSError"]],
    )


@pytest.mark.slow
def test_label_text(scripts, tmp_path, service):
    service.refusal = lambda x, attempt: (429, {"Retry-After": "0"}) if attempt == 1 and "7 " in x else None
    options = ["--model", "any", "--rows", 40, "--rate", "12/s", "--interrupt-after", 2]
    endpoint = {"OPENAI_BASE_URL": service.url, "OPENAI_API_KEY": "none", "NO_PROXY": "*", "no_proxy": "*"}
    printed = scripts.python(EXAMPLES / "label_text.py", "out", *options, env=endpoint).stdout
    assert "Preview of Labeller: 10 of 40 rows" in printed
    assert 10 <= int(re.search(r"Interrupted. Dataset: (\d+) rows", printed)[1]) < 40
    assert "Finished: 16 of 40" in printed
    assert all(
        (row["label"] == "positive") == ("good" in row["text"]) for row in mapper.load(tmp_path / "out")
    )
    assert (len(service.paid), set(service.paid.values())) == (40, {1})


def test_fix_and_keep(scripts, tmp_path):
    scripts.python(EXAMPLES / "fix_and_keep.py", "out", "--clips", 30)
    rows = list(mapper.concat(mapper.load_splits(tmp_path / "out").values()))
    assert (len(rows), sorted(row["id"] for row in rows if row["fixed"])) == (30, [9, 19, 29])
    assert np.allclose([row["rms"] for row in rows], 0.5 / 2**0.5, atol=0.01)
