"""The examples, at a small size, against the same work done plainly."""

import base64
import io
import sysconfig
from pathlib import Path

import numpy as np
from helpers import REPOSITORY

import mapper

EXAMPLES = REPOSITORY / "examples"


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
