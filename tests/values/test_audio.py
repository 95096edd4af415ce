"""Audio reads as float32 at the column's rate, keeps its bytes if unchanged, and is never silently short."""

import io
import sys

import av
import datasets
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import returning
from media import clip, tone

import mapper
from mapper.values import sound

STEREO = np.stack([tone(800), tone(800, hertz=100)])


def of_files(*files, **settings):
    return mapper.load(
        {"audio": list(files), "x": list(range(len(files)))}, schema={"audio": mapper.Audio(**settings)}
    )


def of_theirs(*files, **settings):
    schema = datasets.Features(audio=datasets.Audio(**settings)).arrow_schema
    rows = [
        {"audio": {"bytes": one, "path": "a.wav"} if isinstance(one, bytes) else {"path": str(one)}}
        for one in files
    ]
    return mapper.load(datasets.Dataset(pa.Table.from_pylist(rows, schema)))


def bytes_in(dataset, name="audio"):
    return [one["bytes"] for one in dataset.to_arrow()[name].to_pylist()]


def by_ffmpeg(format, codec, samples, is_variable=False, **options):
    with av.open(buffer := io.BytesIO(), "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=48_000, layout="mono")
        if is_variable:
            stream.codec_context.options = {"flags": "+qscale", "global_quality": "236"}
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def test_channels_and_rates(tmp_path):
    path = clip(tmp_path / "a.wav", STEREO.T, subtype="FLOAT")
    mixed, both = (of_files(path, mono=mono)[0]["audio"] for mono in (True, False))
    assert (list(mixed), mixed["sampling_rate"], mixed["path"]) == (
        ["array", "sampling_rate", "path"],
        8000,
        str(path),
    )
    assert (np.array_equal(both["array"], STEREO), np.array_equal(mixed["array"], STEREO.mean(axis=0))) == (
        True,
        True,
    )
    for mono in (True, False):
        faster = of_files(path).cast_column("audio", mapper.Audio(16000, mono))[0]["audio"]
        expected = np.stack([tone(1600, 16000), tone(1600, 16000, 100)])
        assert (faster["array"].dtype, faster["sampling_rate"]) == (np.float32, 16000)
        assert np.allclose(
            faster["array"][..., 200:-200],
            (expected.mean(axis=0) if mono else expected)[..., 200:-200],
            atol=2e-3,
        )
    assert of_files(path).cast_column("audio", datasets.Audio(4000)).features["audio"] == mapper.Audio(4000)
    for wrong in ({"sampling_rate": 0}, {"sampling_rate": "16k"}, {"mono": 2}):
        with pytest.raises(ValueError, match="is not valid"):
            mapper.Audio(**wrong)


def test_what_libsndfile_cannot_read_or_would_cut_short_goes_to_ffmpeg(monkeypatch):
    loud_then_quiet = np.concatenate(
        [np.random.default_rng(0).normal(0, 0.2, 24_000), np.zeros(72_000)]
    ).astype("f4")
    headless = by_ffmpeg("mp3", "libmp3lame", loud_then_quiet, is_variable=True, write_xing="0")
    assert soundfile.info(io.BytesIO(headless)).duration < 1
    half = by_ffmpeg("mp3", "libmp3lame", tone(48_000))
    files = [
        headless,
        half + half,
        *(by_ffmpeg(*kind, tone(96_000)) for kind in (("mp4", "aac"), ("webm", "libopus"))),
    ]
    for one in of_files(*files, sampling_rate=16000)["audio"]:
        assert (one["array"].dtype, 2 <= len(one["array"]) / 16000 < 2.1, one["array"].max() > 0.3) == (
            np.float32,
            True,
            True,
        )
    monkeypatch.setitem(sys.modules, "av", None)
    assert len(of_files(half)[0]["audio"]["array"]) == 48_000
    with pytest.raises(ValueError, match="pip install av"):
        of_files(files[2])[0]


@pytest.mark.parametrize("format", ["WAV", "AIFF", "FLAC", "OGG", "MP3"])
def test_a_file_that_is_cut_short_fails_by_name(tmp_path, format):
    whole = clip(None, np.random.default_rng(0).uniform(-0.5, 0.5, 80_000), format=format)
    (path := tmp_path / "a.wav").write_bytes(whole[: len(whole) // 2])
    assert len(of_files(whole)[0]["audio"]["array"]) == 80_000
    with pytest.raises(ValueError, match=r"cannot decode .*a\.wav"):
        mapper.load(path)[0]


def test_junk_playlists_and_oversized_files_are_refused(tmp_path, monkeypatch):
    other = clip(tmp_path / "other.wav")
    for junk in (b"", b"<html>" * 99, f"ffconcat version 1.0\nfile {other.name}\n".encode()):
        monkeypatch.chdir(tmp_path)
        with pytest.raises(ValueError, match="no audio"):
            of_files(junk)[0]
    streamed = bytearray(other.read_bytes())
    streamed[4:8] = streamed[40:44] = b"\xff" * 4
    assert len(of_files(bytes(streamed))[0]["audio"]["array"]) == 800
    monkeypatch.setattr(sound, "MAX_SAMPLES", 799)
    for data in (other, by_ffmpeg("mp4", "aac", tone(4800))):
        with pytest.raises(ValueError, match="limit of 799 samples"):
            of_files(data)[0]


@pytest.mark.parametrize(
    "format", ["python", "numpy", pytest.param("torch", marks=[pytest.mark.torch, pytest.mark.slow])]
)
def test_what_is_left_unchanged_keeps_its_bytes_and_is_decoded_once(make_pool, monkeypatch, format):
    def fn(row):
        return {**row, "copy": row["audio"], "kind": type(row["audio"]["array"]).__name__}

    decodings, decode = [], sound.decode
    monkeypatch.setattr(sound, "decode", lambda data: (decodings.append(1), decode(data))[1])
    data = of_files(mp3 := clip(format="MP3"), sampling_rate=16000)
    result = make_pool(workers=0).map(fn, data, format=format, version="1")
    assert (len(decodings), bytes_in(result), bytes_in(result, "copy")) == (1, [mp3], [mp3])
    assert (result.features["copy"], result["kind"]) == (
        mapper.Audio(16000),
        ["Tensor" if format == "torch" else "ndarray"],
    )


def test_changed_samples_come_back_exactly(mapped, refused):
    def louder(row):
        row["audio"]["array"] *= 3 * row["x"] or 1

    def at_4000(row):
        return {"audio": {"array": row["audio"]["array"][::2], "sampling_rate": 4000}}

    data = of_files(clip(), clip(), sampling_rate=8000)
    array, result = data[0]["audio"]["array"], mapped(louder, data)
    assert (result.features["audio"], bytes_in(result)[0]) == (mapper.Audio(8000), clip())
    assert np.array_equal(result[1]["audio"]["array"], array * 3)
    slower = mapped(at_4000, data)[1]["audio"]
    assert (slower["sampling_rate"], np.array_equal(slower["array"], array[::2])) == (4000, True)
    assert np.array_equal(
        mapped(lambda row: {"audio": {**row["audio"], "array": STEREO}}, data)[0]["audio"]["array"], STEREO
    )
    refused(lambda row: at_4000(row) if row["x"] else {}, data, "Audio(8000, True) at row 0", "schema=")
    precise = mapped(lambda row: {"audio": {**row["audio"], "array": np.array([0.1])}}, data)[0]["audio"]
    assert (precise["array"].tolist(), precise["sampling_rate"]) == ([0.1], 8000)
    noted = mapped(lambda row: {"audio": {"bytes": row["audio"]["bytes"], "note": 1}}, data)
    assert noted[0]["audio"] == {"bytes": clip(), "note": 1}


def test_a_declared_column_takes_a_path_bytes_or_samples(mapped, refused, tmp_path):
    path = clip(tmp_path / "a.wav", subtype="FLOAT")
    samples = {"array": tone(800).astype(np.float64).tolist(), "sampling_rate": 8000}
    values = path, str(path), path.read_bytes(), {"path": str(path)}, samples
    result = mapped(*returning(*values, None), schema={"v": mapper.Audio()})
    assert [one and one["array"].tolist() for one in result["v"]] == [tone(800).tolist()] * 5 + [None]
    wrong = [
        tone(9),
        {**samples, "array": [1, 2]},
        {**samples, "array": np.zeros((800, 2))},
        {**samples, "speaker": 1},
    ]
    for value in wrong:
        refused(*returning(value), "audio", schema={"v": mapper.Audio()})


def test_a_hugging_face_column_gives_its_bytes_and_decodes_when_asked(mapped, make_pool, tmp_path):
    def silence(row):
        row["audio"]["array"][:] = 0

    path = clip(tmp_path / "a.wav")
    data = of_theirs(clip(), path, sampling_rate=16000)
    assert list(data["audio"]) == [{"bytes": clip(), "path": "a.wav"}, {"bytes": None, "path": str(path)}]
    assert (of_theirs(b"junk")[0]["audio"]["bytes"], data.features["audio"]) == (b"junk", mapper.Audio(16000))
    result = mapped(
        lambda row: {"seconds": len(row["audio"]["array"]) / row["audio"].get("sampling_rate")}, data
    )
    assert (result["seconds"], result.to_hf().features["audio"]) == ([0.1, 0.1], datasets.Audio(16000))
    assert (bytes_in(result), bytes_in(result.save(tmp_path / "out"))) == ([clip(), None], [clip()] * 2)
    assert not mapped(silence, data)[0]["audio"]["array"].any()
    encoded = mapped(lambda row: {"audio": {**row["audio"], "text": "a"}}, data)
    assert encoded[0]["audio"] == {"bytes": clip(), "path": "a.wav", "text": "a"}
    assert len(mapper.concat([data, of_files(clip(), sampling_rate=16000)])[2]["audio"]["array"]) == 1600
    assert "array" not in of_theirs(clip(), decode=False)[0]["audio"]
    pool = make_pool(workers=0)
    for frames in (800, 80):
        clip(path, tone(frames))
        assert pool.map(lambda row: {"n": len(row["audio"]["array"])}, data)["n"] == [1600, 2 * frames]


def test_parquet_keeps_the_feature_for_both_libraries(tmp_path):
    of_files(clip(tmp_path / "a.wav", STEREO.T), sampling_rate=4000, mono=False).to_parquet(
        tmp_path / "t.parquet"
    )
    (tmp_path / "a.wav").unlink()
    again = mapper.load(tmp_path / "t.parquet")
    assert (again.features["audio"], again[0]["audio"]["array"].shape) == (
        mapper.Audio(4000, False),
        (2, 400),
    )
    assert datasets.Features.from_arrow_schema(again.schema)["audio"] == datasets.Audio(4000)
    with pytest.raises(mapper.SchemaError, match=r"Audio\(4000, False\) at row 0"):
        mapper.concat([again, of_files(clip())])
