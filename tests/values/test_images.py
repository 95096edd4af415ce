"""An image comes back with its pixels, its orientation and, if unchanged, its bytes."""

import io

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import numbers, returning
from PIL import Image, ImageFile, ImageOps

import mapper

ORIENTATION = 0x0112


def photo(path, size=(8, 4), mode="RGB", orientation=1):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.effect_noise(size, 60).convert(mode).save(path, exif=exif)
    return str(path)


def looks(image):
    return image.mode, image.size, image.tobytes(), image.getexif().get(ORIENTATION, 1)


def bytes_in(dataset, name="v"):
    return [one["bytes"] for one in dataset.to_arrow()[name].to_pylist()]


def of_paths(*paths, **options):
    return datasets.Dataset.from_dict({"image": list(paths)}).cast_column("image", datasets.Image(**options))


def test_pixels_beyond_the_palette_are_kept(mapped):
    bare, short = (
        Image.frombytes("P", (2, 2), bytes(pixels)) for pixels in ([0, 5, 20, 200], [0, 1, 2, 255])
    )
    short.putpalette(range(9))
    for given, back in zip((bare, short), mapped(*returning(bare, short))["v"], strict=True):
        assert (looks(back), looks(back.convert("RGB"))) == (looks(given), looks(given.convert("RGB")))


def closed(path):
    with Image.open(path) as image:
        return image


def decoded(path):
    (image := Image.open(path)).load()
    return image


def painted(path):
    (image := Image.open(path)).putpixel((0, 0), (1, 2, 3))
    return image


def drafted(path):
    (image := Image.open(path)).draft("L", (2, 1))
    return image


def fetched(path):
    with open(path, "rb") as file:
        return Image.open(io.BytesIO(file.read()))


@pytest.mark.parametrize("orientation", [1, 6])
def test_an_opened_file_keeps_its_bytes_until_it_is_changed(mapped, tmp_path, orientation):
    path = photo(tmp_path / "a.jpg", orientation=orientation)
    ways = [
        Image.open,
        closed,
        decoded,
        fetched,
        painted,
        drafted,
        lambda path: Image.open(path).convert("L"),
    ]
    result = mapped(lambda row: {"v": ways[row["x"]](path)}, numbers(len(ways)))
    assert [data == (tmp_path / "a.jpg").read_bytes() for data in bytes_in(result)] == [True] * 4 + [
        False
    ] * 3
    assert list(map(looks, result["v"])) == [looks(way(path)) for way in [Image.open] * 4 + ways[4:]]
    assert looks(ImageOps.exif_transpose(result[0]["v"])) == looks(result.to_hf()[0]["v"])


def test_a_damaged_file_fails_its_row(refused, tmp_path):
    photo(path := tmp_path / "a.jpg", (200, 200))
    path.write_bytes(path.read_bytes()[:3000])
    refused(lambda row: {"v": Image.open(path)}, numbers(1), "truncated")


@pytest.mark.parametrize("format", ["python", "numpy"])
def test_an_image_that_is_read_and_kept_is_decoded_once(make_pool, tmp_path, monkeypatch, format):
    def fn(row):
        return {"copy": row["image"]} if format == "python" else {"shape": row["image"].shape}

    original = open(photo(tmp_path / "a.jpg", orientation=6), "rb").read()  # noqa: SIM115
    data, decodings = mapper.load({"image": [original]}, schema={"image": mapper.Image()}), []
    prepare = ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(
        ImageFile.ImageFile, "load_prepare", lambda self: (decodings.append(1), prepare(self))
    )
    result = make_pool(workers=0).map(fn, data, format=format, version="1")
    assert (len(decodings), bytes_in(result, "image")) == (1, [original])
    if format == "python":
        assert (bytes_in(result, "copy"), result[0]["copy"].size) == ([original], (4, 8))


def test_a_mode_is_applied_on_reading(mapped, refused, tmp_path):
    paths = [photo(tmp_path / f"{mode}.png", mode=mode) for mode in ("L", "RGBA")]
    for data in (
        of_paths(*paths, mode="RGB"),
        mapper.load({"image": paths}).cast_column("image", mapper.Image("RGB")),
    ):
        result = mapped(lambda row: {"mode": row["image"].mode, "copy": row["image"]}, data)
        assert (
            result["mode"]
            == [one.mode for name in ("image", "copy") for one in result[name]][2:]
            == ["RGB"] * 2
        )
        assert (result.features["image"], result.to_hf()[1]["image"].mode) == (mapper.Image("RGB"), "RGB")
        grey = mapped(lambda row: {"image": row["image"].convert("L")}, data)
        assert (grey[0]["image"].mode, grey.to_hf()[0]["image"].mode) == ("L", "L")
        refused(
            lambda row, i: {"image": row["image"].convert("L")} if i else {}, data, "mode", with_indices=True
        )
    with pytest.raises(ValueError, match="no image mode 'rgb'"):
        mapper.Image("rgb")


def test_a_declared_image_takes_a_path_bytes_an_array_or_an_image(mapped, refused, tmp_path):
    path = tmp_path / "a.png"
    image = Image.open(photo(path))
    values = path, str(path), path.read_bytes(), {"path": str(path)}, np.array(image), image.copy()
    result = mapped(*returning(*values, None), schema={"v": mapper.Image()})
    assert [one and looks(one) for one in result["v"]] == [looks(image)] * 6 + [None]
    for value in (7, np.zeros((2, 2, 3))):
        refused(*returning(value), "image", schema={"v": mapper.Image()})


def test_a_changed_image_file_runs_its_rows_again(make_pool, calls, tmp_path):
    def fn(row):
        calls.add(0)
        return {"width": row["image"].width}

    pool, paths = (
        make_pool(workers=1, shard_size=1),
        [photo(tmp_path / f"{n}.png", (10, 1)) for n in range(3)],
    )
    assert pool.map(fn, of_paths(*paths))["width"] == [10] * 3
    photo(paths[1], (99, 1))
    assert (pool.map(fn, of_paths(*paths))["width"], len(calls.seen())) == ([10, 99, 10], 4)


def test_what_must_stand_alone_holds_its_images(pool, tmp_path):
    paths = [photo(tmp_path / f"{n}.png", (n + 1, 1)) for n in range(20)]
    data = mapper.load(
        {"v": paths, "many": [[path, None] for path in paths]},
        schema={"v": mapper.Image(), "many": [mapper.Image()]},
    )
    data.to_parquet(tmp_path / "t.parquet")
    results = [
        data.save(tmp_path / "saved"),
        pool.filter(lambda row: True, data, output=tmp_path / "out"),
        mapper.load(tmp_path / "t.parquet"),
    ]
    theirs = mapper.load(of_paths(*paths)).save(tmp_path / "theirs")
    for path in tmp_path.glob("*.png"):
        path.unlink()
    for result in results:
        assert [(row["v"].width, row["many"][0].width, row["many"][1]) for row in result] == [
            (n, n, None) for n in range(1, 21)
        ]
    assert theirs[19]["image"].width == 20
    assert (
        datasets.Features.from_arrow_schema(pq.read_schema(tmp_path / "t.parquet"))["v"] == datasets.Image()
    )
    with pytest.warns(UserWarning, match="files of column '(v|many)' cannot be read"):
        data.save(tmp_path / "late")
