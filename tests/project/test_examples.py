"""The examples, at a small size, against the same work done plainly."""

import base64
import io
import os
import re
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from helpers import REPOSITORY
from media import clip, pictures, tone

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


@pytest.mark.slow
def test_decode_audio(scripts, tmp_path):
    import soundfile

    scripts.python(EXAMPLES / "decode_audio.py", "audio", "--clips", 10)
    clips, decoded = mapper.load(tmp_path / "audio/clips.parquet"), mapper.load(tmp_path / "audio/decoded")
    assert decoded["duration"] == [1, 2, 3, 4, 5] * 2
    for stored, row in zip(clips, decoded, strict=True):
        array, rate = soundfile.read(io.BytesIO(base64.b64decode(stored["mp3"])))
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
    from tokenizers import Tokenizer

    printed = scripts.python(EXAMPLES / "pack_text.py", "--files", 12).stdout
    encode, paths = (
        Tokenizer.from_pretrained("openai-community/gpt2").encode,
        Path(sysconfig.get_path("stdlib")).glob("*.py"),
    )
    tokens = sum(len(encode(path.read_text()).ids) + 1 for path in sorted(paths)[:12])
    assert printed == f"12 files, {-(-tokens // 512)} blocks, {tokens} tokens read\n"


@pytest.mark.torch
@pytest.mark.slow
def test_build_corpus(scripts, tmp_path):
    printed = scripts.python(EXAMPLES / "build_corpus.py", "work", "--files", 30).stdout
    assert re.findall(r"code: (\d+) of 36 files", printed) == ["30", "30"]
    assert re.findall(r"rows (\d+) to (\d+)", printed) == [("0", "12"), ("12", "24"), ("0", "12")]
    run = dict(re.findall(r"(\w+): (\d+) rows run", printed))
    assert (run.pop("pack") != "1", run) == (True, {"clean": "1", "minhash": "1", "tokenise": "1"})
    corpus = mapper.load(tmp_path / "work/corpus")
    assert {(row["input_ids"].shape, row["input_ids"].dtype.name) for row in corpus} == {((256,), "uint16")}
    assert len(list((tmp_path / "work/corpus").iterdir())) > 1


@pytest.mark.torch
@pytest.mark.slow
def test_embed_text(scripts):
    shape, closest = scripts.python(EXAMPLES / "embed_text.py").stdout.splitlines()
    assert (shape, "kitten" in closest) == ("float32 (4, 384)", True)


def test_resize_images(scripts, tmp_path):
    pictures(tmp_path / "photos", "a.png", "b.png", "c.png")
    (tmp_path / "photos/b.png").write_bytes(b"<html>")
    printed = scripts.python(EXAMPLES / "resize_images.py", "photos", "out").stdout
    assert [image.size for image in mapper.load(tmp_path / "out")["image"]] == [(64, 64)] * 2
    assert re.search(r"1 failed row\n.*\n +1 +\S*UnidentifiedImageError.*image 'b\.png'", printed)


@pytest.mark.torch
@pytest.mark.slow
def test_whisper_features(scripts, tmp_path):
    import soundfile
    import soxr
    from transformers import WhisperProcessor

    def write(seconds):
        for name, length in seconds.items():
            if not (tmp_path / f"clips/{name}.mp3").exists():
                clip(tmp_path / f"clips/{name}.mp3", tone(length * 44_100, 44_100), 44_100, "MP3")
        lines = ["file_name,sentence", *(f"{name}.mp3,Clip {name}." for name in seconds)]
        (tmp_path / "clips/metadata.csv").write_text("\n".join(lines))

    def run():
        return scripts.python(EXAMPLES / "whisper_features.py", "clips", "out.parquet").stdout

    write(seconds := {"a": 1, "long": 31, "b": 2, "broken": 1})
    (tmp_path / "clips/broken.mp3").write_bytes(b"<html>")
    assert re.match(r"2 of 4 clips; 0 reused\n1 failed row.*broken\.mp3", run(), re.DOTALL)
    write({"new": 3, **seconds})
    assert run().startswith("3 of 5 clips; 3 reused")
    processor, rows = (
        WhisperProcessor.from_pretrained("openai/whisper-tiny"),
        mapper.load(tmp_path / "out.parquet"),
    )
    assert (rows["seconds"], processor.decode(rows[2]["labels"], skip_special_tokens=True)) == (
        [3, 1, 2],
        "Clip b.",
    )
    samples = soxr.resample(*soundfile.read(tmp_path / "clips/b.mp3", dtype="float32"), 16_000)
    expected = processor.feature_extractor(samples, sampling_rate=16_000).input_features[0]
    assert np.allclose(rows[2]["input_features"], expected, atol=1e-4)


@pytest.mark.vision
@pytest.mark.slow
def test_train_on_photos(scripts, tmp_path, monkeypatch):
    from PIL import Image

    draw = {
        "fractal": lambda n: Image.effect_mandelbrot((240 + 9 * n, 240), (-2, -1.2, 1, 1.2), 20 + n),
        "noise": lambda n: Image.effect_noise((240, 240), 40 + 5 * n),
    }
    for kind in draw:
        (tmp_path / "photos" / kind).mkdir(parents=True)
        for number in range(8):
            draw[kind](number).save(tmp_path / f"photos/{kind}/{number}.jpg")
    draw["noise"](9).save(tmp_path / "photos/fractal/misfiled.jpg")
    monkeypatch.setattr(sys, "executable", os.environ["VISION_PYTHON"])
    kept, *steps = scripts.python(EXAMPLES / "train_on_photos.py", "photos", "--steps", 8).stdout.splitlines()
    losses = [float(line.split()[-1]) for line in steps]
    assert (kept, len(losses), losses[-1] < losses[0] / 2) == (
        "Kept 16 of 17 photos of fractal, noise",
        8,
        True,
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
