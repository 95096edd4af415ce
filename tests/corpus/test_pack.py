"""`pack` against a plain loop, however its documents are cut into windows."""

import itertools
import random
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_arrow
from hypothesis import given, settings
from hypothesis import strategies as st

import mapper
from mapper.api import packing
from mapper.corpus import packing as functions


def plainly_packed(documents, length, separator=None, last="keep"):
    ending = [] if separator is None else [separator]
    stream = [
        (token, row)
        for row, tokens in enumerate(documents)
        if tokens is not None
        for token in tokens + ending
    ]
    rows = [stream[start : start + length] for start in range(0, len(stream), length)]
    return [
        {
            "ids": [token for token, _ in row] + [last] * (length - len(row)) * (last != "keep"),
            "seq_lengths": [len(list(run)) for _, run in itertools.groupby(row, lambda pair: pair[1])],
        }
        for row in rows
        if len(row) == length or last != "drop"
    ]


def documents_of(lengths):
    tokens = itertools.count(1)
    return [None if length is None else list(itertools.islice(tokens, length)) for length in lengths]


def table_of(documents, item=None):
    return pa.table({"ids": pa.array(documents, pa.list_(item or pa.int32()))})


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_BYTES", 2000)
    monkeypatch.setattr(packing, "FITTED_DOCUMENTS", 64)


@given(
    st.lists(st.sampled_from([None, 0, 1, 2, 3, 7, 30]), min_size=1, max_size=20),
    st.integers(1, 12),
    st.sampled_from([None, 0]),
    st.sampled_from(["keep", "drop", 0]),
    st.sampled_from([1, 60, 10**6]),
)
def test_rows_are_those_of_one_stream_whatever_the_windows(lengths, length, separator, last, window_bytes):
    documents = documents_of(lengths)
    with (
        tempfile.TemporaryDirectory() as cache,
        pytest.MonkeyPatch.context() as patch,
        mapper.Pool(workers=0, durable=False, progress=False, cache_dir=cache) as pool,
    ):
        patch.setattr(packing, "WINDOW_BYTES", window_bytes)
        packed = pool.pack(table_of(documents), "ids", length, separator, last)
        assert list(packed) == plainly_packed(documents, length, separator, last)
        assert packed.schema.types == [pa.list_(pa.int32())] * 2


@pytest.mark.any_backend(slow_on_ray=True)
@pytest.mark.parametrize("split", [True, False])
def test_workers_and_files_do_not_change_the_rows(pool, make_pool, tmp_path, small_windows, split):
    documents = documents_of(random.Random(0).choices(range(31), k=500))
    pq.write_table(table_of(documents), tmp_path / "in.parquet", row_group_size=37)
    packed = pool.pack(tmp_path / "in.parquet", "ids", 32, separator=0, split=split)
    other = make_pool(workers=0, shard_size=1, durable=False).pack(
        table_of(documents), "ids", 32, 0, split=split
    )
    assert list(packed) == list(other)
    assert not split or list(packed) == plainly_packed(documents, 32, 0)
    assert (packed.history[-1].function, packed.history[-1].rows_run) == (
        "pack" if split else "pack_whole",
        500,
    )
    assert pool.pack(tmp_path / "in.parquet", "ids", 32, separator=0, split=split).history == packed.history
    assert list(mapper.load(packed.path)) == list(other)


def test_rows_are_cut_across_the_batches_of_one_window(inline, tmp_path):
    lengths = [*random.Random(0).choices(range(3000), k=600), 700_000, 5]
    offsets = np.cumsum([0, *lengths])
    table = pa.table({"ids": pa.ListArray.from_arrays(offsets, np.arange(1, offsets[-1] + 1, dtype="i4"))})
    path = write_arrow(tmp_path / "in.arrow", table, rows_a_batch=7)
    for length in (1000, 600_000):
        ids, pieces = inline.pack(path, "ids", length).to_arrow().combine_chunks().columns
        ends = np.union1d(offsets[1:], np.arange(length, offsets[-1], length))
        assert np.array_equal(ids.chunk(0).flatten(), table["ids"].chunk(0).flatten())
        assert np.array_equal(ids.chunk(0).offsets[:-1], np.arange(0, offsets[-1], length))
        assert np.array_equal(np.cumsum(pieces.chunk(0).flatten()), ends[ends > 0])


def test_whole_documents_go_where_they_fit_best(inline):
    packed = inline.pack(table_of(documents_of([2, 5, 4, 0, 3, None, 1])), "ids", 6, last=0, split=False)
    assert packed[:] == {
        "ids": [[1, 2, 8, 9, 10, 11], [3, 4, 5, 6, 7, 15], [12, 13, 14, 0, 0, 0]],
        "seq_lengths": [[2, 4], [5, 1], [3]],
    }


@settings(max_examples=15)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.integers(1, 60))
def test_every_document_is_whole_in_one_row_however_it_was_read(lengths, rows_a_batch):
    documents = documents_of(lengths)
    table = table_of(documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functions, "FITTED_TOKENS", 1)
        patch.setattr(functions, "FITTED_ROWS", 4)
        runs = []
        for most in (rows_a_batch, 60):
            patch.setattr("mapper.corpus.tokens.recut", lambda _, *__, most=most: table.to_batches(most))
            batches = functions.pack_whole(mapper.load(table)._source, 0, 10, [0], None)
            runs.append([row for batch in batches for row in batch.to_pylist()])
    assert runs[0] == runs[1]
    pieces = [
        piece.tolist()
        for row in runs[0]
        for piece in np.split(row["ids"], np.cumsum(row["seq_lengths"])[:-1])
    ]
    assert sorted(pieces) == sorted([*one, 0] for one in documents)
    assert max(len(row["ids"]) for row in runs[0]) <= 10


@pytest.mark.parametrize("split", [True, False])
def test_columns_stay_in_step_and_keep_their_types(inline, split):
    types = {"ids": pa.uint16(), "mask": pa.bool_(), "labels": pa.int64(), "weights": pa.float32()}
    rows = {
        "ids": [[1, 2], [3]],
        "mask": [[True, False], [True]],
        "labels": [[1, -100], [3]],
        "weights": [[0.5, 1], [2]],
    }
    table = pa.table(
        {name: pa.array(rows[name], pa.list_(types[name])) for name in types} | {"url": ["a", "b"]}
    )
    separator, padding = (
        dict(zip(types, values, strict=True)) for values in ([65535, 1, 9, 0.25], [0, 0, -100, 0])
    )
    packed = inline.pack(table, list(types), 6, separator, padding, split)
    assert packed.schema.types == [*map(pa.list_, types.values()), pa.list_(pa.int32())]
    assert list(packed) == [
        {
            "ids": [1, 2, 65535, 3, 65535, 0],
            "mask": [True, False, True, True, True, False],
            "labels": [1, -100, 9, 3, 9, -100],
            "weights": [0.5, 1, 0.25, 2, 0.25, 0],
            "seq_lengths": [3, 2],
        }
    ]
    with pytest.warns(UserWarning, match="separator=7 goes into every packed column, 'labels' too"):
        assert inline.pack(table, ["ids", "labels"], 6, 7, split=split)[0]["labels"] == [1, -100, 7, 3, 7]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ([np.array([1, 2], "u2"), np.array([3, 4], "u2")], "array([1, 2, 3], dtype=uint16)"),
        (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), "[1, 2, 3]"),
        (pa.array([[1, 2], [3, 4]], pa.large_list(pa.uint64())), "[1, 2, 3]"),
        (pa.array([[1, 2], [3, 4]], pa.list_view(pa.int16())), "[1, 2, 3]"),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]])), "[1, 2, 3]"),
    ],
    ids=["arrays", "fixed", "large", "view", "tensor"],
)
def test_any_kind_of_list_is_packed(inline, column, expected):
    packed = inline.pack({"ids": column}, "ids", 3)
    assert (repr(packed[0]["ids"]), list(packed[1]["ids"])) == (expected, [4])


@pytest.mark.parametrize("documents", [[[], None], [None]])
def test_documents_without_a_token_give_no_row(inline, documents):
    assert [len(inline.pack({"ids": documents}, "ids", 4, split=split)) for split in (True, False)] == [0, 0]


@pytest.mark.parametrize(
    ("ids", "mask", "options", "words"),
    [
        ([1, 2], [1], {}, "row 300 has 2 values in 'ids' and 1 in 'mask'"),
        ([1, 2], None, {}, "row 300 has 2 values in 'ids' and 0 in 'mask'"),
        ([1, 2], [1, None], {}, "row 300 has a null among the tokens of 'mask'"),
        ([1] * 5, [1] * 5, {"split": False}, "row 300 has 5 tokens, which do not fit in length=4"),
        ([1] * 4, [1] * 4, {"split": False, "separator": {"ids": 0, "mask": 1}}, "4 tokens and a separator"),
    ],
)
def test_a_document_that_cannot_be_packed_is_named(inline, small_windows, ids, mask, options, words):
    columns = {"ids": [[1]] * 300 + [ids], "mask": [[1]] * 300 + [mask]}
    with pytest.raises(mapper.InputError, match=words):
        inline.pack(columns, ["ids", "mask"], 4, **options)


def test_a_stopped_pack_resumes_from_its_folder(make_pool, pool, small_windows, monkeypatch, tmp_path):
    documents = documents_of(random.Random(0).choices(range(31), k=300))
    read = functions.documents_in

    def interrupted(window, first_row):
        yield from read(window, first_row)
        if first_row > 100 and len(list((tmp_path / "cache/results").iterdir())) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(functions, "documents_in", interrupted)
    with pytest.raises(KeyboardInterrupt):
        make_pool(workers=0, shard_size=1).pack(table_of(documents), "ids", 32, 0)
    [folder] = (path.parents[1] for path in (tmp_path / "cache").rglob("_mapper/job.json"))
    assert 0 < len(mapper.load(folder, partial=True)) < 100
    assert list(pool.resume(folder)) == plainly_packed(documents, 32, 0)
