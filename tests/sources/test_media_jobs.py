"""Media stay where they lie until a result must stand alone, and a row never has another file's bytes."""

import contextlib
import os
import shutil
import socket
import sys
from pathlib import Path

import datasets
import numpy as np
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from helpers import files_in, manifest_of, replace_unseen
from media import clip, heard, picture, pictures, tar, widths
from PIL import Image, ImageFile

import mapper


@pytest.fixture
def photos(tmp_path):
    return pictures(tmp_path / "photos", *(f"{kind}/{number}.png" for kind in "ab" for number in range(3)))


def width_of(calls):
    def fn(row):
        calls.add(row["image"].width)
        return {"width": row["image"].width}

    return fn


def bytes_under(folder):
    return sum(files_in(folder).values())


def test_opening_and_a_function_that_leaves_them_alone_read_no_media(scripts, photos):
    clip(scripts.folder / "clips/a.wav")
    printed = scripts.run("""
        import sys, mapper
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
        for source, options in [("photos", {}), ("photos/*/*", {}), ("clips", {}), ("clips", {"file_format": "files"})]:
            mapper.load(source, **options).map(lambda row: {"n": 1}, num_proc=0).filter(lambda row: True, num_proc=0)
        print([name for name in opened if name.endswith((".png", ".wav"))], {"PIL", "soundfile"} & set(sys.modules))
    """)
    assert printed.stdout == "[] set()\n"


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("layout", ["folder", "tar"])
def test_a_cached_result_copies_no_media_and_every_way_out_holds_them(pool, tmp_path, layout):
    noise = np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8)
    (source := tmp_path / "in").mkdir()
    for number, pixels in enumerate(noise):
        Image.fromarray(pixels).save(source / f"{number}.png")
    files = [path.read_bytes() for path in sorted(source.iterdir())]
    if layout == "tar":
        shutil.rmtree(source)
        tar(source / "a.tar", [(f"{number}.png", data) for number, data in enumerate(files)])
    data = mapper.load(source).rename_columns({"png": "image"} if layout == "tar" else {})
    added = pool.map(lambda row: {**row, "width": row["image"].width}, data)
    again = pool.flat_map(lambda row: [{"image": row["image"]}], added)
    assert bytes_under(tmp_path / "cache") < len(files[0])
    added.to_parquet(tmp_path / "t.parquet")
    tables = [
        *(pyarrow.dataset.dataset(one.path, format="arrow").to_table() for one in (added, again)),
        pyarrow.dataset.dataset(
            pool.filter(lambda row: True, added, output=tmp_path / "out").path, format="arrow"
        ).to_table(),
        pq.read_table(tmp_path / "t.parquet"),
        *(added.to_arrow(), pa.table(added), added.with_format("arrow")[:], added.to_hf().data.table),
    ]
    saved = added.save(tmp_path / "saved")
    shutil.rmtree(source)
    for table in (*tables, saved.to_arrow()):
        assert [one["bytes"] for one in table["image"].to_pylist()] == files
        assert table["image"][3]["path"].as_py() == str(source / "3.png" if layout == "folder" else "3.png")
    assert np.array_equal(saved.with_format("numpy")[:]["image"], noise)
    assert (added["width"], widths(mapper.load(again.path))) == ([200] * 4, [200] * 4)


def test_only_the_rows_of_new_and_changed_files_run_again(inline, calls, photos):
    fn = width_of(calls)
    assert inline.map(fn, photos)["width"] == calls.take() == [1, 2, 3, 4, 5, 6]
    assert (len(inline.map(fn, photos)), calls.take()) == (6, [])
    picture(photos / "a/1.png", 77)
    picture(photos / "0/new.png", 88)
    (photos / "b/2.png").unlink()
    result = inline.map(fn, photos)
    assert (result["width"], widths(result), calls.take()) == (
        [88, 1, 77, 3, 4, 5],
        [88, 1, 77, 3, 4, 5],
        [88, 77],
    )
    assert result["label"] == [0, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("layout", ["folder", "tar"])
def test_other_bytes_under_the_same_size_and_time_give_no_stale_row(inline, tmp_path, layout):
    def write(level):
        Image.new("L", (1, 1), level).save(path := tmp_path / "one.bmp")
        if layout == "tar":
            return tar(tmp_path / "a.tar", [("a.image.bmp", path.read_bytes())])
        return path

    def fn(row):
        return {"level": row["image.bmp" if layout == "tar" else "image"].getpixel((0, 0))}

    path = write(1)
    assert inline.map(fn, path)["level"] == [1]
    with replace_unseen(path):
        write(2)
    assert inline.map(fn, path)["level"] == [2]


@pytest.mark.parametrize("change", [os.unlink, lambda path: picture(path, 50)], ids=["gone", "changed"])
def test_a_file_that_has_changed_or_gone_is_an_input_error(pool, inline, photos, tmp_path, change):
    def forgiving(row):
        try:
            return {"height": row["image"].height}
        except Exception:
            return {"height": -1}

    async def awaited(row):
        return forgiving(row)

    data = mapper.load(photos)
    result = inline.map(lambda row: {"n": 1}, data)
    change(photos / "b/1.png")
    for read in (
        lambda: data[4],
        lambda: result[4],
        lambda: result.path,
        lambda: result.save(tmp_path / "saved"),
        lambda: result.to_parquet(tmp_path / "t.parquet"),
        result.to_hf,
        lambda: inline.map(lambda row: {"n": 1}, data),
        lambda: pool.map(forgiving, result, on_error="skip"),
        lambda: inline.map(forgiving, result, threads=2, on_error="skip"),
        lambda: inline.map(awaited, result),
        lambda: inline.map(lambda batch: None, result, batched=True, format="pandas", on_error="skip"),
        lambda: inline.map(lambda batch: None, result, batched=True, format="arrow", on_error="skip"),
        lambda: inline.map(
            lambda batch: None, result, batched=True, output=tmp_path / "out", on_error="skip"
        ),
    ):
        with pytest.raises(mapper.InputError, match=r"photos/b/1\.png (has changed|was there)"):
            read()
    assert (result[3]["image"].width, len(inline.filter(lambda row: True, data.remove_columns("image")))) == (
        4,
        6,
    )


def test_a_corrupt_or_oversized_file_fails_its_row_by_name(inline, photos, monkeypatch):
    (photos / "a/0.png").write_bytes(b"<html>404</html>")
    (photos / "a/1.png").write_bytes(picture(None, 2000, "JPEG")[:700])
    picture(photos / "a/2.png", 5000)
    os.truncate(photos / "b/0.png", 3 << 30)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4500)
    result, _ = heard(inline.map, lambda row: {"width": row["image"].width}, photos, on_error="skip")
    assert result["width"] == [5, 6]
    names, causes = (
        ["a/0.png", "a/1.png", "a/2.png", "b/0.png"],
        ["identify", "truncated", "exceeds limit", "at most"],
    )
    for failure, name, cause in zip(result.failures, names, causes, strict=True):
        assert (name in failure.message, cause in failure.message) == (True, True), failure.message
    with pytest.raises(OSError, match=r"a/1\.png"):
        mapper.load(photos)[1]
    with pytest.raises(mapper.InputError, match=r"b/0\.png has 3,221,225,472 bytes.*Filter out"):
        mapper.load(photos).to_arrow()


@pytest.mark.parametrize(("module", "package"), [("PIL.Image", "pillow"), ("soundfile",) * 2, ("soxr",) * 2])
def test_a_missing_library_ends_the_job_with_its_install_command(
    inline, tmp_path, monkeypatch, module, package
):
    path = picture(tmp_path / "a.png") if package == "pillow" else clip(tmp_path / "a.wav")
    data = mapper.load(path, schema=None if package == "pillow" else {"audio": mapper.Audio(16000)})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        inline.map(lambda row: {**row}, data, on_error="skip", version="1")


def test_a_failed_job_resumes_without_the_cache(pool, calls, photos, tmp_path):
    def fn(row):
        assert row["image"].width != 4 or (tmp_path / "fixed").exists()
        return width_of(calls)(row)

    with pytest.raises(mapper.MapError):
        pool.map(fn, photos, output=tmp_path / "out", on_error="defer")
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "fixed").touch()
    assert pool.resume(tmp_path / "out")["width"] == sorted(calls.take()) == [1, 2, 3, 4, 5, 6]
    assert (widths(pool.map(fn, photos, output=tmp_path / "out")), calls.take()) == ([1, 2, 3, 4, 5, 6], [])


@pytest.mark.parametrize("format", ["python", "numpy", "pandas", "arrow", "polars"])
def test_in_every_format_a_batch_has_the_media_decoded_at_most_once(inline, photos, monkeypatch, format):
    def fn(batch):
        images = batch["image"].to_pylist() if format == "arrow" else list(batch["image"])
        return {"seen": [len(one["bytes"]) if isinstance(one, dict) else np.shape(one)[1] for one in images]}

    decodings, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(
        ImageFile.ImageFile, "load_prepare", lambda self: (decodings.append(1), prepare(self))
    )
    result = inline.map(fn, photos, batched=True, format=format, version="1")
    sizes = [path.stat().st_size for path in sorted(photos.rglob("*.png"))]
    assert (len(decodings), result["seen"]) == (
        (0, sizes) if format in ("arrow", "polars") else (6, [1, 2, 3, 4, 5, 6])
    )
    (photos / "a/0.png").unlink()
    with pytest.raises(mapper.InputError):
        result[0]


def test_an_automatic_batch_goes_by_the_size_of_the_files(inline, tmp_path):
    for number in range(9):
        os.truncate(picture(tmp_path / f"big/{number}.png"), 7 << 20)
    assert inline.map(
        lambda batch: {"n": [len(batch["image"])] * len(batch["image"])}, tmp_path / "big", batched=True
    )["n"] == [4] * 8 + [1]


def test_a_cast_to_a_plain_type_leaves_no_reference(inline, photos, tmp_path):
    data, first = mapper.load(photos), photos / "a/0.png"
    packed = mapper.load(tar(tmp_path / "a.tar", [("a.png", first.read_bytes())]))
    raw = datasets.Image(decode=False)
    assert data.cast_column("image", raw)[0]["image"] == {"bytes": None, "path": str(first)}
    assert inline.map(lambda row: None, data, schema={"image": raw})[0]["image"]["path"] == str(first)
    assert packed.cast_column("png", raw)[0]["png"] == {"bytes": first.read_bytes(), "path": "a.png"}
    assert data.cast_column("image", pa.binary())[0]["image"] == first.read_bytes()
    assert data.cast_column("image", datasets.Image(mode="L"))[0]["image"].mode == "L"
    theirs = datasets.Dataset.from_dict({"image": [str(first)]}).cast_column("image", datasets.Image())
    assert (
        widths(mapper.concat([theirs, data]))
        == widths(mapper.concat([theirs, data]).to_hf())
        == [1, *range(1, 7)]
    )


def test_any_files_are_rows_whose_bytes_are_read_on_first_touch(pool, inline, tmp_path):
    contents = {"__init__.py": b"", "a.csv": b"x\n1\n", "b.png": picture(None, 3), "sub/README.md": b"\xff\0"}
    for name, data in {**contents, "README.md": b"", ".git/HEAD": b"", "Thumbs.db": b""}.items():
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    rows = [
        {"path": str(tmp_path / "in" / name), "size": len(one), "bytes": one}
        for name, one in contents.items()
    ]
    data = mapper.load(tmp_path / "in", file_format="files")
    assert (list(data), data.features["bytes"]) == (rows, pa.large_binary())
    assert list(mapper.load(tmp_path / "in/*.csv", file_format="files")) == rows[1:2]
    assert data.cast_column("bytes", mapper.Image())[2]["bytes"].width == 3
    read = pool.map(lambda row: {"n": len(row["bytes"])}, data).remove_columns("n")
    read.to_parquet(tmp_path / "t.parquet")
    for exported in (
        pq.read_table(tmp_path / "t.parquet").to_pylist(),
        polars.DataFrame(read).to_dicts(),
        read.to_hf(),
    ):
        assert list(exported) == rows
    edited = inline.map(
        lambda row: {"bytes": b"new"} if row["size"] == 4 else {}, data, output=tmp_path / "out"
    )
    Path(rows[1]["path"]).unlink()
    assert edited["bytes"] == [b"", b"new", contents["b.png"], b"\xff\0"]
    with pytest.raises(mapper.InputError, match=r"a\.csv"):
        read[1]


def test_no_output_is_left_with_a_reference(inline, photos, tmp_path):
    def fn(row):
        assert row["image"].width != 4
        yield {"copy": row["image"]}

    with pytest.raises(mapper.MapError) as caught:
        inline.flat_map(fn, photos)
    kept = inline.flat_map(
        lambda row: [{"copy": row["image"]}], photos, output=caught.value.path, if_changed="keep"
    )
    clips = mapper.load(clip(photos / "a.wav"))
    borrowed = inline.map(lambda row: {"copy": clips[0]["audio"]}, {"x": [0]}, output=tmp_path / "out")
    folders = kept.path, borrowed.path
    shutil.rmtree(photos)
    assert widths(mapper.load(folders[0]), "copy") == [1, 2, 3, 4, 5, 6]
    assert len(mapper.load(folders[1])[0]["copy"]["array"]) == 800


def test_an_address_that_a_function_opens_is_not_stamped(inline, tmp_path, monkeypatch):
    def fn(row):
        with contextlib.suppress(OSError):
            open("http://127.0.0.1/a?token=hunter2").close()

    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda *arguments: attempts.append(arguments))
    manifest = manifest_of(inline.map(fn, {"x": [0]}, output=tmp_path / "out").path)
    assert (attempts, manifest["segments"][0]["reads"]) == ([], [])
