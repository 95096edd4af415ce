"""Folders of images and audio: which files are rows, and what they are called."""

import json
import os
import pickle
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from media import clip, heard, picture, pictures, tar, widths

import mapper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def labels(dataset):
    return dataset.features["label"].int2str(dataset["label"][:])


def test_folders_are_labels_however_the_files_are_named():
    pictures("pets", "cat/_DSC1.JPG", "cat/b.png", "dog/a b#?%.webp")
    for name in (".DS_Store", "cat/Thumbs.db", "README.md", "cat/._b.png", "__MACOSX/cat/c.png", "notes.txt"):
        picture(f"pets/{name}")
    pictures("pets", ".ipynb_checkpoints/x.png", "dog/@eaDir/y.png")
    files = ["pets/cat/_DSC1.JPG", "pets/cat/b.png", "pets/dog/a b#?%.webp"]
    for source in ("pets", Path("pets").absolute(), "pets/*", "pets/*/*", "pets/**", "pets/**/*.*", files):
        data = pickle.loads(pickle.dumps(mapper.load(source)))
        assert (widths(data), labels(data)) == ([1, 2, 3], ["cat", "cat", "dog"]), source
    assert data.features == {"image": mapper.Image(), "label": mapper.ClassLabel(["cat", "dog"])}
    assert (data[2]["image"].filename, data.num_rows) == (os.path.abspath(files[2]), 3)
    assert mapper.load("pets/cat").column_names == mapper.load(files[1]).column_names == ["image"]
    assert widths(data.shuffle(0)) == [
        [1, 2, 3][index] for index in mapper.load({"x": [0, 1, 2]}).shuffle(0)["x"]
    ]


def test_a_name_that_is_not_utf_8_and_a_link_that_loops():
    pictures("pets", "cat/a.png", os.fsdecode(b"d\xf6g/\xff.png"))
    Path("pets/cat/again").symlink_to("..")
    data = mapper.load("pets")
    assert (widths(data), labels(data), widths(data.save("out"))) == ([1, 2], ["cat", "d\\xf6g"], [1, 2])
    Path("pets/cat/b.png").symlink_to("not-fetched")
    with pytest.raises(mapper.InputError, match=r"b\.png: No such file.*link"):
        mapper.load("pets")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train/a/1 train/b/2 val/b/3", {"train": ["a", "b"], "val": ["b"]}),
        ("data/train/a/1 data/train/b/2 data/test/3", {"test": 1, "train": ["a", "b"]}),
        ("train2017/1 val2017/2", {"train2017": 1, "val2017": 1}),
        ("train/a/1 train/b/2 unlabelled/3", {"train": ["a", "b"], "unlabelled": 1}),
        ("bus/1 train/2", {"train": ["bus", "train"]}),
        ("bullet_train/1 test_tube/2 tench/3", {"train": ["bullet_train", "tench", "test_tube"]}),
        ("train_1 test_2", {"test": 1, "train": 1}),
        ("train_1 test_2 cat", {"train": 3}),
        ("test/1", {"test": 1}),
    ],
)
def test_splits_are_told_from_classes(names, expected):
    splits = mapper.load_splits(pictures("all", *(f"{name}.png" for name in names.split())))
    assert {
        name: labels(one) if "label" in one.features else len(one) for name, one in splits.items()
    } == expected
    assert len({one.features["label"] for one in splits.values() if "label" in one.features}) <= 1


def test_files_at_different_depths_have_no_labels_and_a_warning_says_so():
    data, said = heard(mapper.load, pictures("pets", "cat/1.png", "dog/2.png", "3.png"))
    assert (data.column_names, len(data), "pets/3.png lies less deep" in said) == (["image"], 3, True)


def test_a_folder_of_several_kinds_says_what_it_has_and_how_to_choose():
    pictures("mixed", "a.png", "b.png")
    clip("mixed/c.wav")
    for source in ("mixed", "mixed/*"):
        with pytest.raises(
            mapper.InputError, match=r"1 audio \(such as c.wav\) and 2 image.*file_format='audio' or"
        ):
            mapper.load(source)
        assert widths(mapper.load(source, file_format="image")) == [1, 2]
        assert mapper.load(source, file_format="audio")[0]["audio"]["sampling_rate"] == 8000
    with pytest.raises(mapper.InputError, match="among files of other kinds"):
        mapper.load(["mixed/a.png", "mixed/c.wav"])
    with pytest.raises(mapper.InputError, match="no file for file_format='tar'"):
        mapper.load("mixed", file_format="tar")
    pictures("mixed", *(f"{number}.png" for number in range(10)))
    Path("mixed/film.mp4").touch()
    data, said = heard(mapper.load, "mixed")
    assert (len(data), "left out c.wav, film.mp4" in said) == (12, True)
    clip("album/1.flac", format="FLAC")
    picture("album/cover.jpg")
    assert mapper.load("album").column_names == ["audio"]


def test_a_folder_with_a_table_keeps_its_rows():
    pictures("data", "logo.png")
    Path("data/notes.txt").write_text("hello")
    Path("data/rows.csv").write_text("file_name\nlogo.png\n")
    tar("data/backup.tar", [("a.txt", b"a")])
    for source in ("data", "data/*"):
        assert mapper.load(source)[:] == {"file_name": ["logo.png"]}
    tar("data/more.tar", [("b.txt", b"b")])
    assert "backup.tar, more.tar" in heard(mapper.load, "data")[1]
    pictures("data", "more/1.png", "more/2.png")
    data, said = heard(mapper.load, "data")
    assert (data.column_names, "more/1.png, more/2.png" in said, "file_format='image'" in said) == (
        ["file_name"],
        True,
        True,
    )


def write_metadata(path, rows):
    table = pa.Table.from_pylist(rows)
    if path.endswith(".parquet"):
        pq.write_table(table, path)
    elif path.endswith(".jsonl"):
        Path(path).write_text("\n".join(map(json.dumps, rows)))
    else:
        lines = [table.column_names, *(row.values() for row in rows)]
        Path(path).write_text("\n".join(",".join(map(str, line)) for line in lines))


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_metadata_gains_the_media_and_keeps_its_own_columns_and_order(ending, make_pool):
    pictures("set", "a.png", "sub/b.png")
    rows = [{"file_name": "sub/b.png", "zip": "007"}, {"file_name": "a.png", "zip": "010"}]
    write_metadata(f"set/metadata.{ending}", rows)
    for data in (mapper.load("set"), mapper.load("set/**"), mapper.load("set", file_format="image")):
        assert (data.column_names, widths(data)) == (["file_name", "zip", "image"], [2, 1])
        assert list(data.remove_columns("image")) == rows == list(mapper.load(f"set/metadata.{ending}"))
    result = make_pool(workers=0).map(lambda row: {"width": row["image"].width}, "set")
    assert result["width"] == widths(result) == [2, 1]


def test_names_as_people_write_them_and_names_that_lead_out():
    secret = picture("secret.png", 99).absolute()
    pictures("set", "a.png", "sub/b.png", unicodedata.normalize("NFD", "é.png"), "unlisted.png")
    inside = [" ./a.png ", "sub\\b.png", "é.png", os.path.abspath("set/a.png"), "sub/../a.png"]
    outside = [
        "../secret.png",
        str(secret),
        "sub/../../secret.png",
        f"file://{secret}",
        "..\\secret.png",
        "gone.png",
    ]
    write_metadata("set/metadata.jsonl", [{"file_name": name} for name in (*inside, *outside, None)])
    data, said = heard(mapper.load, "set")
    assert widths(data) == widths(data.save("out")) == [1, 2, 3, 1, 1] + [None] * 7
    assert ("names ../secret.png" in said, "and 3 more" in said, "set/unlisted.png" in said) == (True,) * 3


def test_metadata_may_name_several_files_and_kinds():
    pictures("set", "a.png", "b.png")
    clip("set/c.wav")
    row = {"mask_file_name": "b.png", "file_names": ["a.png", "b.png"], "file_name": "c.wav", "audio": 7}
    write_metadata("set/metadata.jsonl", [row, dict.fromkeys(row)])
    first, second = mapper.load("set")
    assert (first["mask"].width, [one.width for one in first["images"]]) == (2, [1, 2])
    assert (first["audio"], len(first["audio_file"]["array"]), set(second.values())) == (7, 800, {None})


def test_splits_with_and_without_metadata():
    pictures("set", "train/a.png", "test/b.png")
    write_metadata("set/train/metadata.csv", [{"file_name": "a.png", "text": "x"}])
    splits = mapper.load_splits("set")
    assert {name: (widths(one), len(one.features)) for name, one in splits.items()} == {
        "train": ([1], 3),
        "test": ([2], 1),
    }
    data, said = heard(mapper.load, "set")
    assert (widths(data), "test/b.png" in said) == ([1], True)


def test_metadata_that_names_no_media_stays_a_table():
    pictures("set", "a.png")
    write_metadata("set/metadata.csv", [{"file": "a.png", "text": "x"}])
    data, said = heard(mapper.load, "set")
    assert (data.column_names, "has no `file_name`" in said) == (["file", "text"], True)


def test_a_card_s_configs_are_chosen_by_name():
    pictures("repo", "small/train/cat/1.png", "small/train/dog/2.png", "large/3.png", "large/4.png")
    write_metadata("repo/large/metadata.csv", [{"file_name": f"{number}.png"} for number in (4, 3)])
    Path("repo/lines.txt").write_text("one\n")
    Path("repo/README.md").write_text(
        "---\nconfigs:\n- {config_name: small, data_dir: small}\n- {config_name: lines, data_files: '*.txt'}\n"
        "- {config_name: large, default: true, data_files: [{split: test, path: [large/*.png, large/*.csv]}]}\n---\n"
    )
    assert labels(mapper.load("repo", name="small")) == ["cat", "dog"]
    assert mapper.load("repo", name="lines")["text"] == ["one"]
    assert widths(mapper.load_splits("repo")["test"]) == widths(mapper.load("repo", name="large")) == [4, 3]
    with pytest.raises(mapper.InputError, match=r"no config 'smal'\. Did you mean 'small'"):
        mapper.load("repo", name="smal")
    with pytest.raises(mapper.InputError, match="Give that folder"):
        mapper.load("repo/lines.txt", name="lines")


@pytest.mark.parametrize("files", ["data_dir: {}", "data_files: '{}/**'"])
def test_without_a_name_the_default_config_alone_is_loaded(files):
    pictures(
        "repo", *(f"{size}/train/{kind}/1.png" for size in ("small", "large") for kind in ("cat", "dog"))
    )
    small, large = (f"config_name: {size}, {files.format(size)}" for size in ("small", "large"))
    card = f"---\nconfigs:\n- {{{small}}}\n- {{{large}%s}}\n---\n"
    Path("repo/README.md").write_text(card % ", default: true")
    data = mapper.load("repo")
    assert (widths(data), labels(data)) == ([3, 4], ["cat", "dog"])
    Path("repo/README.md").write_text(card % "")
    with pytest.raises(mapper.InputError, match="Choose one with name="):
        mapper.load("repo")


def test_metadata_whose_media_have_not_been_fetched_says_so():
    Path("set").mkdir()
    write_metadata("set/metadata.csv", [{"file_name": "a.png"}])
    data, said = heard(mapper.load, "set")
    assert (data.column_names, "names a.png, which its folder lacks" in said) == (["file_name"], True)


def test_a_result_s_folder_opens_whatever_kind_of_file_is_asked_for():
    mapper.load(pictures("pets", "a.png")).save("out")
    assert widths(mapper.load("out", file_format="image")) == [1]
    assert mapper.load(["out", "pets"], file_format="files").column_names == ["path", "size", "bytes"]
