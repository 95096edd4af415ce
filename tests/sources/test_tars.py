"""WebDataset tars, as writers and as `tar` make them."""

import gzip
import io
import json
import os
import subprocess
import tarfile

import msgpack
import numpy as np
import pyarrow as pa
import pytest
from media import clip, heard, picture, pictures, tar, widths

import mapper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def saved(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


def samples(start, stop):
    return [
        member
        for number in range(start, stop)
        for member in ((f"{number}.png", picture(None, number + 1)), (f"{number}.cls", b"%d\n" % number))
    ]


@pytest.mark.parametrize(
    ("name", "mode"), [("a.tar", "w"), ("a.tar.gz", "w:gz"), ("a.tgz", "w:gz"), ("a.tar", "w:xz")]
)
def test_each_ending_is_a_column(tmp_path, name, mode):
    members = {
        "seg.PNG": picture(None, 5),
        "flac": clip(format="FLAC"),
        "txt": "grüß".encode(),
        "json": b'{"tags": ["x"], "n": 1}',
        "more.json.gz": gzip.compress(b"[1, 2]"),
        "npy": saved(np.save, np.ones((2, 3), np.float16)),
        "npz": saved(np.savez, a=np.arange(2)),
        "msg": msgpack.packb({"a": 1}),
        "pickle": b"not run",
    }
    path = tar(
        tmp_path / name, [*((f"v1.0/a.{one}", data) for one, data in members.items()), ("b.txt", b"")], mode
    )
    first, second = data = mapper.load(path)
    assert (data.column_names, data.features["flac"]) == (["__key__", *members], mapper.Audio())
    assert (first.pop("seg.PNG").width, first.pop("flac")["path"], first.pop("npz")["a"].tolist()) == (
        5,
        "v1.0/a.flac",
        [0, 1],
    )
    assert (first["npy"].dtype, first.pop("npy").shape) == (np.float16, (2, 3))
    assert list(first.values()) == ["v1.0/a", "grüß", {"tags": ["x"], "n": 1}, [1, 2], {"a": 1}, b"not run"]
    assert second == dict.fromkeys(members) | {"__key__": "b", "txt": ""}
    path.unlink()
    if mode == "w":
        with pytest.raises(mapper.InputError, match=r"a\.tar was there"):
            data[0]
    else:
        assert data[0]["seg.PNG"].width == 5


def test_a_new_tar_costs_only_its_rows_and_an_index_is_made_once(pool, calls, tmp_path, monkeypatch):
    def fn(row):
        calls.add(row["png"].width)
        return {"sum": row["png"].width + row["cls"]}

    for name, span in {"train-2": (0, 2), "train-10": (2, 4)}.items():
        tar(tmp_path / f"in/{name}.tar", samples(*span))
    assert pool.map(fn, tmp_path / "in")["sum"] == [1, 3, 5, 7]
    tar(tmp_path / "in/train-3.tar", samples(9, 10))
    assert (pool.map(fn, tmp_path / "in/*.tar")["sum"], calls.take()[4:]) == ([1, 3, 19, 5, 7], [10])
    monkeypatch.setattr(tarfile, "open", None)
    assert widths(pool.filter(lambda row: True, tmp_path / "in").select([4, 0, 2]), "png") == [4, 1, 10]


def test_a_folder_packed_by_tar_in_any_order_with_links_and_strays(tmp_path):
    folder = pictures(tmp_path / "set", "a.png", "b.png", "._a.png", ".git/x.png")
    for name in ("a.txt", "b.txt", "c.txt", "README.md", ".DS_Store"):
        (folder / name).write_text(name)
    (folder / "c.png").hardlink_to(folder / "a.png")
    names = sorted((path.name for path in folder.iterdir()), key=lambda name: name[::-1])
    subprocess.run(["tar", "cf", "../a.tar", *(f"./{name}" for name in names)], cwd=folder, check=True)
    data = mapper.load(tmp_path / "a.tar")
    assert (data["__key__"], data["txt"], widths(data, "png")) == (
        ["./a", "./b", "./c"],
        ["a.txt", "b.txt", "c.txt"],
        [1, 2, 1],
    )


def test_no_name_leads_out_of_a_tar(tmp_path):
    link = tarfile.TarInfo("link.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(picture(tmp_path / "secret.png", 99))
    hard = tarfile.TarInfo("hard.png")
    hard.type, hard.linkname = tarfile.LNKTYPE, link.linkname
    members = [
        ("../up.png", picture()),
        (link, b""),
        (hard, b""),
        (link.linkname, picture(None, 2)),
        ("bare", b""),
    ]
    for mode in ("w", "w:gz"):
        data, said = heard(mapper.load, tar(tmp_path / "in/a.tar", members, mode))
        assert (widths(data, "png"), data[0]["png"].filename) == ([2], link.linkname.lstrip("/"))
        assert [name for name in ("../up.png", "link.png, hard.png", "bare") if name not in said] == []
    assert not (tmp_path / "up.png").exists()


def test_a_member_that_cannot_be_decoded_is_named_at_every_load(tmp_path):
    members = [("a.cls", b"cat"), ("b.cls", b"7"), ("b.cls", b"8"), ("c.npy", saved(np.save, np.array([{}])))]
    path = tar(tmp_path / "a.tar", members)
    for _ in range(2):
        data, said = heard(mapper.load, path)
        assert (data["cls"], data["npy"]) == ([None, 7, 8, None], [None] * 4)
        assert [
            word
            for word in ("a.cls: cannot", "c.npy: cannot", "b.cls: the name comes again")
            if word not in said
        ] == []
    data, _ = heard(mapper.load, path, schema={"cls": pa.string(), "npy": pa.binary()})
    assert (data["cls"], data[3]["npy"]) == (["cat", "7", "8", None], members[3][1])


def test_json_of_several_kinds_becomes_json(tmp_path):
    values = [{"a": "x"}, {"a": [1]}, 3]
    members = [(f"{number}.json", json.dumps(one).encode()) for number, one in enumerate(values)]
    data, said = heard(mapper.load, tar(tmp_path / "a.tar", members))
    assert (data["json"], data.features["json"], "mapper.Json" in said) == (values, mapper.Json(), True)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:2048],
        lambda data: data[:2100],
        lambda data: data[:2600],
        lambda data: data[:2048] + b"x" * 512 + data[2560:],
        lambda data: data + data,
        lambda data: gzip.compress(data)[:-20],
        lambda data: b"",
    ],
    ids=["between members", "in a header", "in a member", "header", "joined", "gzip", "empty"],
)
def test_a_damaged_tar_is_never_read_as_a_shorter_one(tmp_path, damage):
    (tmp_path / "a.tar").write_bytes(damage(tar(None, samples(0, 3))))
    with pytest.raises(mapper.InputError, match=r"cannot read .*a\.tar"):
        mapper.load(tmp_path / "a.tar")


def test_a_corrupt_member_fails_its_row_with_both_names(make_pool, tmp_path):
    path = tar(tmp_path / "a.tar", [*samples(0, 1), ("bad.png", b"junk")])
    result, said = heard(make_pool(workers=0).filter, lambda row: row["png"].width, path, on_error="skip")
    assert (len(result), f"bad.png in {path}" in said) == (1, True)


@pytest.mark.torch
@pytest.mark.slow
def test_tensors_are_read_and_no_pickle_is_run(tmp_path):
    import torch

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    members = [
        (name, saved(lambda file, one=one: torch.save(one, file)))
        for name, one in {"a.pth": torch.arange(2), "b.pth": Trap()}.items()
    ]
    data, said = heard(mapper.load, tar(tmp_path / "a.tar", members))
    assert (data[0]["pth"].tolist(), data[1]["pth"], "b.pth: cannot" in said) == ([0, 1], None, True)
    assert not (tmp_path / "ran").exists()


def test_a_name_cannot_pass_for_a_reference_to_another_file(tmp_path):
    found = picture(tmp_path / "secret", 99).stat()
    forged = tarfile.TarInfo("a.png")
    forged.pax_headers = {
        "path": f"a\0{found.st_size}:{found.st_mtime_ns}\0{tmp_path}/secret\x000\0{found.st_size}\0.png"
    }
    assert widths(mapper.load(tar(tmp_path / "a.tar", [(forged, picture(None, 2))])), "png") == [2]


def test_names_with_many_dots_are_refused_and_make_no_column_each(tmp_path):
    path = tar(tmp_path / "a.tar", [(f"shot 10.{number}.png", b"") for number in range(501)])
    with pytest.raises(mapper.InputError, match=r"no WebDataset.*Unpack it"):
        mapper.load(path)
