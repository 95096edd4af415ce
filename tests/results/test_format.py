"""The folder that a job leaves, as docs/format.md describes it."""

import json
import os
import re
import shutil
import stat

import pyarrow as pa
import pyarrow.dataset
import pytest
import xxhash
from helpers import manifest_of, numbers, shards_of, write_arrow

import mapper


@pytest.fixture
def folder(make_pool, tmp_path):
    fn = lambda row: {"v": [None, 1, 0.5][row["x"] // 4]}  # noqa: E731
    return make_pool(workers=0, shard_size=3).map(fn, numbers(12), output=tmp_path / "out").path


def test_a_finished_folder_is_plain_and_can_be_moved(folder, tmp_path):
    expected = pa.table({"x": range(12), "v": [None] * 4 + [1.0] * 4 + [0.5] * 4})
    moved = shutil.move(folder, tmp_path / "moved [1]")
    names = sorted(os.listdir(moved))
    assert [re.sub(r"-[0-9a-f]+", "", name) for name in names] == [
        f"{row:020}.arrow" for row in (0, 3, 6, 9)
    ] + ["_manifest.json"]
    assert pa.concat_tables(pa.ipc.open_file(path).read_all() for path in shards_of(moved)) == expected
    assert pyarrow.dataset.dataset(moved, format="arrow").to_table() == expected
    assert mapper.load(moved).to_arrow() == expected


def test_the_manifest_lists_ranges_sizes_and_checksums(folder):
    manifest = manifest_of(folder)
    assert (manifest["format"], manifest["version"], manifest["requires"]) == ("arrow-mapper", 1, [])
    assert [(one["start"], one["stop"], one["rows"]) for one in manifest["segments"]] == [
        (x, x + 3, 3) for x in (0, 3, 6, 9)
    ]
    for [part] in (segment["parts"] for segment in manifest["segments"]):
        data = (folder / part["path"]).read_bytes()
        assert (part["columns"], part["size"], part["checksum"]) == (
            ["x", "v"],
            len(data),
            f"xxh3_64:{xxhash.xxh3_64_hexdigest(data)}",
        )


def test_other_readers_see_the_schema_of_a_result_with_no_rows(pool):
    result = pool.map(lambda batch: {"x": []}, numbers(5), batched=True)
    assert pyarrow.dataset.dataset(result.path, format="arrow").to_table() == pa.table(
        {"x": pa.array([], pa.int64())}
    )


def edit_manifest(folder, edit):
    manifest = manifest_of(folder)
    edit(manifest)
    (folder / "_manifest.json").write_text(json.dumps(manifest))


def test_unknown_keys_are_ignored(folder):
    edit_manifest(
        folder,
        lambda m: [
            one.update(future=1) for one in (m, m["job"], m["segments"][0], m["segments"][0]["parts"][0])
        ],
    )
    assert mapper.load(folder)["x"] == list(range(12))


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.update(version=2), "newer format"),
        (lambda m: m.update(requires=["teleportation"]), "teleportation"),
        (lambda m: m.pop("segments"), "segments"),
        (lambda m: m.update(arrow_schema="AAAA"), "schema"),
        (lambda m: m["segments"].pop(1), "do not meet at row 3"),
        (lambda m: m["segments"].pop(), "9 of 12 rows"),
        (lambda m: m["segments"][0].update(rows=4), "miscounts"),
        (lambda m: m["segments"][1].update(parts=m["segments"][0]["parts"]), "twice"),
        (
            lambda m: m["segments"][0]["parts"][0].update(path="../00000000000000000000-0.arrow"),
            "inside the folder",
        ),
        (
            lambda m: m["segments"][0]["parts"][0].update(path="/data/00000000000000000000-0.arrow"),
            "inside the folder",
        ),
        (lambda m: m.clear(), "not written by"),
    ],
)
def test_a_manifest_that_is_malformed_too_new_or_points_outside_is_refused(folder, edit, words):
    edit_manifest(folder, edit)
    with pytest.raises(mapper.CorruptDataError, match=words):
        mapper.load(folder)


def test_a_shard_that_is_missing_or_of_the_wrong_size_is_refused_when_opened(folder):
    first, second, *_ = shards_of(folder)
    os.truncate(first, 100)
    second.unlink()
    data = mapper.load(folder)
    assert data[11]["x"] == 11
    for row, words in ((0, "100 bytes instead of"), (3, "is missing")):
        with pytest.raises(mapper.CorruptDataError, match=words):
            data[row]


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_files_follow_the_umask_but_the_stored_function_is_private(pool, tmp_path, umask, mode):
    pool.map(lambda row: None, numbers(1))
    function = tmp_path / "out/_mapper/function.pickle"
    previous = os.umask(umask)
    try:
        result = pool.map(
            lambda row: {"mode": stat.S_IMODE(function.stat().st_mode)}, numbers(4), output=tmp_path / "out"
        )
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) for path in result.path.iterdir()} == {mode}
    assert result[0]["mode"] == 0o600


@pytest.mark.parametrize("name", ["notes.txt", "_manifest.json", "00000000000000000000-abc.arrow"])
def test_an_output_with_someones_files_is_refused_and_left_alone(pool, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("{}")
    for output in (out, out / name):
        with pytest.raises(mapper.OutputError):
            pool.map(lambda row: None, numbers(1), output=output, if_changed="restart")
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [(name, "{}")]


def test_replacing_a_result_deletes_only_its_own_files(folder, pool):
    theirs = [folder / "README.md", folder / "00000000000000000000-abc.arrow"]
    for path in theirs:
        path.write_text("mine")
    assert pool.map(lambda row: None, numbers(1), output=folder, if_changed="restart")["x"] == [0]
    assert [path.read_text() for path in theirs] == ["mine", "mine"]
    assert len(list(folder.iterdir())) == 4


def test_the_output_is_never_the_inputs_own_folder(folder, pool, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "files").mkdir()
    file = write_arrow(tmp_path / "files/a.arrow", pa.table(numbers(1)))
    for data, output in ((folder, folder), (folder, tmp_path / "link"), (file, file.parent)):
        with pytest.raises(mapper.OutputError, match="own input"):
            pool.map(lambda row: None, data, output=output, if_changed="restart")


@pytest.mark.parametrize("durable", [True, False])
def test_durable_syncs_each_shard_before_its_record_and_the_manifest_last(
    make_pool, tmp_path, monkeypatch, durable
):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: (synced.append(os.path.basename(os.readlink(f"/proc/self/fd/{fd}"))), fsync(fd)),
    )
    result = make_pool(durable=durable).map(lambda row: None, numbers(1), output=tmp_path / "out")
    if durable:
        start = synced.index(shards_of(result.path)[0].name + ".tmp")
        assert synced[start + 1 :] == [
            "shards",
            "journal",
            "publish.json.tmp",
            "_mapper",
            "out",
            "_manifest.json.tmp",
            "out",
            "_mapper",
        ]
    else:
        assert synced == []
