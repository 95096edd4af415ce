"""Text by the line, `.npy` files, and rows that come one at a time."""

import gzip
import pickle
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from media import clip, picture, widths

import mapper
from mapper.sources.formats import npy, txt
from mapper.sources.text import file as text_file

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@given(
    text=st.text(["a", "é", "\n", "\r", "\x0b", "\u2028", '"', ","]),
    encoding=st.sampled_from(["utf-8", "utf-16"]),
)
def test_lines_are_pythons_wherever_the_blocks_end(tmp_path_factory, text, encoding):
    (path := tmp_path_factory.mktemp("lines") / "a.txt").write_bytes(text.encode(encoding))
    with pytest.MonkeyPatch.context() as patch, open(path, encoding=encoding) as file:
        patch.setattr(txt, "BATCH_BYTES", 3)
        patch.setattr(text_file, "BLOCK_BYTES", 5)
        assert mapper.load(path, encoding=encoding)["text"] == [line.removesuffix("\n") for line in file]


def test_a_folder_of_text(tmp_path, make_pool, monkeypatch):
    files = {
        "train/10.txt": b"c",
        "train/2.txt.gz": gzip.compress(b"\xef\xbb\xbfa\r\n\r\n007\r\n"),
        "test/0.txt": b"",
    }
    for name, data in {**files, "README.txt": b"no", "LICENSE": b"no", "logo.png": picture()}.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    splits = make_pool(workers=0).map(lambda row: None, mapper.load_splits(tmp_path / "in"))
    assert {name: list(one["text"]) for name, one in splits.items()} == {
        "test": [],
        "train": ["a", "", "007", "c"],
    }
    (log := tmp_path / "a.log").write_text("x,y\n1,2\n")
    assert mapper.load(tmp_path / "*.log", file_format="txt")["text"] == ["x,y", "1,2"]
    assert list(mapper.load(log.rename(tmp_path / "a.txt"), delimiter=",")) == [{"x": 1, "y": 2}]
    (tmp_path / "long.txt").write_text("a\n" + "b" * (2 << 20))
    monkeypatch.setattr(txt, "MAX_RECORD_CHARS", 10)
    with pytest.raises(mapper.InputError, match="line 2: it is longer"):
        mapper.load(tmp_path / "long.txt")


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(7,), (7, 3), (7, 2, 3), (0, 3)], ids=str)
@pytest.mark.parametrize("dtype", ["f2", ">i4", "u8", "?", "U3", "M8[s]"])
def test_an_npy_file_has_a_row_for_each_first_index(tmp_path, monkeypatch, dtype, shape, order):
    monkeypatch.setattr(npy, "PIECE_BYTES", 20)
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    data = pickle.loads(pickle.dumps(mapper.load(tmp_path)))
    picked = [5, 0, 5][: len(array)]
    for rows, expected in ((data["array"], array), (data[picked]["array"], array[picked])):
        assert [np.asarray(one).tolist() for one in rows] == expected.tolist()
    if len(shape) > 1 and len(array) and dtype != "U3":
        assert data[6]["array"].dtype == array.dtype.newbyteorder("=")


def test_an_npy_file_is_mapped_in_place(pool, tmp_path):
    np.save(tmp_path / "a.npy", array := np.arange(600_000, dtype=np.float32).reshape(-1, 100))
    before, table = pa.total_allocated_bytes(), mapper.load(tmp_path / "a.npy").to_arrow()
    assert (table.nbytes, pa.total_allocated_bytes() - before < 10_000) == (array.nbytes, True)
    result = pool.map(lambda row: {"top": row["array"].max()}, mapper.load(tmp_path / "a.npy").shuffle(0))
    assert sorted(result["top"]) == array[:, -1].tolist()


def test_an_npy_file_that_makes_no_rows_says_why(tmp_path):
    path = tmp_path / "a.npy"
    for array in (np.array([{}]), np.array(1), np.zeros(2, "i4,f4"), np.zeros((2, 0))):
        np.save(path, array)
        with pytest.raises(mapper.InputError, match=r"makes no rows.*numpy\.load"):
            mapper.load(path)
    np.save(path, np.arange(9))
    for end in (-8, 20):
        path.write_bytes(path.read_bytes()[:end])
        with pytest.raises(mapper.InputError, match="cut short"):
            mapper.load(path)


def test_a_generator_is_streamed_into_the_cache_and_known_by_its_rows(make_pool, calls, tmp_path):
    def rows(count=5000):
        row = {"buffer": np.zeros(2)}
        for row["x"] in range(count):
            row["buffer"][:] = row["x"]
            yield row
        yield {"x": 0.5, "late": "yes"}

    def fn(batch):
        calls.add(0)

    data, pool = mapper.load(rows), make_pool(workers=0)
    assert (data.schema.field("x").type, data[4999]["buffer"].tolist(), data[-1]["late"]) == (
        pa.float64(),
        [4999] * 2,
        "yes",
    )
    assert len(pickle.dumps(data)) < 3000
    pool.map(fn, rows(), batched=True, output=tmp_path / "out")
    shutil.rmtree(tmp_path / "cache")
    assert (len(pool.map(fn, rows(), batched=True, output=tmp_path / "out")), len(calls.take())) == (5001, 6)
    assert widths(
        mapper.load(({"image": picture(None, n)} for n in (1, 2)), schema={"image": mapper.Image()})
    ) == [1, 2]


def test_what_is_wrong_with_a_generator_is_said():
    with pytest.raises(mapper.InputError, match="item 1 of the generator is a int"):
        mapper.load(iter([{"x": 1}, 2]))
    with pytest.raises(mapper.SchemaError, match="int64 at row 0 and string at row 5000"):
        mapper.load({"x": x if x < 5000 else "a"} for x in range(5001))
    with pytest.raises(FileNotFoundError, match="its own"):
        mapper.load({"x": open("its own").read()} for _ in "a")  # noqa: SIM115
    with pytest.raises(mapper.InputError, match="names 'y'"):
        mapper.load(iter([{"x": 1}]), schema={"y": pa.int8()})
    with pytest.warns(UserWarning, match="read before"):
        assert len(mapper.load(iter([]))) == 0


def test_an_iterable_dataset_keeps_its_features_and_its_files(tmp_path):
    features = datasets.Features(
        image=datasets.Image(),
        audio=datasets.Audio(16000),
        label=datasets.ClassLabel(names=["a", "b"]),
        grid=datasets.Array2D((1, 2), "int8"),
    )
    jpeg, wav = picture(None, 3, "JPEG"), clip()
    row = {
        "image": {"bytes": jpeg, "path": None},
        "audio": {"bytes": wav, "path": None},
        "label": 1,
        "grid": [[1, 2]],
    }
    stream = datasets.Dataset(pa.Table.from_pylist([row], features.arrow_schema)).to_iterable_dataset()
    [loaded] = data = mapper.load_splits(datasets.IterableDatasetDict(dev=stream.with_format("numpy")))["dev"]
    assert (data.features["label"].names, loaded["grid"].dtype, loaded["image"].width) == (
        ["a", "b"],
        np.int8,
        3,
    )
    assert (data.to_arrow()["image"][0]["bytes"].as_py(), len(loaded["audio"]["array"])) == (jpeg, 1600)
    assert mapper.load(datasets.IterableDataset.from_generator(lambda: iter([{"x": 1}])))["x"] == [1]
