"""`dedup` against a plain loop, in memory and in parts, and what a later call costs."""

import datetime
import random
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import files_in, replace_unseen
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mapper
from mapper.corpus.duplicates import _repeats
from mapper.results import upkeep


def firsts(values):
    return sorted({value: row for row, value in reversed(list(enumerate(values)))}.values())


def kept_of(pool, columns, **options):
    table = pa.table(columns)
    numbered = table.append_column("row", [list(range(len(table)))])
    return list(pool.dedup(numbered, table.column_names, **options)["row"])


def steps(dataset):
    return [(step.function, step.rows_run, step.rows_reused) for step in dataset.history]


@pytest.mark.any_backend(slow_on_ray=True)
def test_the_first_row_of_each_group_stays_whatever_the_workers(pool, make_pool, tmp_path):
    texts = random.Random(0).choices([None, "", "a", "ab", *map(str, range(300))], k=2000)
    table = pa.table({"text": texts, "n": [row % 3 for row in range(2000)], "row": range(2000)})
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=300)
    for one in (pool, make_pool(workers=0, shard_size=700, cache_dir=tmp_path / "other")):
        kept = one.dedup(tmp_path / "in.parquet", ["text", "n"])
        assert kept.to_arrow().equals(table.take(firsts(zip(texts, table["n"].to_pylist(), strict=True))))


OTHER_NAN = struct.unpack("d", struct.pack("Q", 0xFFF8000000000001))[0]


def ordered(*categories):
    return pa.DictionaryArray.from_arrays([0, 1], categories, ordered=True)


@pytest.mark.parametrize(
    ("columns", "kept"),
    [
        ({"a": ["ab", "a", "", None, "ab"], "b": ["", "b", "ab", "ab", ""]}, [0, 1, 2, 3]),
        ({"a": [1, 2, 0, None, None], "b": [2, 1, 0, 0, 0]}, [0, 1, 2, 3]),
        ({"a": [0.0, -0.0, float("nan"), OTHER_NAN, None, float("inf")]}, [0, 2, 4, 5]),
        ({"a": [[0.0], [-0.0], [], None, [None], [0.0, 0.0]]}, [0, 2, 3, 4, 5]),
        ({"a": [[[1], [2]], [[1, 2]], [[1], [2]], [[], [1, 2]]]}, [0, 1, 3]),
        ({"a": [{"x": -0.0}, {"x": 0.0}, {"x": None}, None, None]}, [0, 2, 3]),
        ({"a": pa.chunked_array([ordered("x", "y"), ordered("y", "z")])}, [0, 1, 3]),
        (
            {"a": pa.array([[("k", 0.0)], [("k", -0.0)], [("j", 0.0)]], pa.map_(pa.string(), pa.float32()))},
            [0, 2],
        ),
        ({"a": pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[0.0, 1], [-0.0, 1], [1, 0]]))}, [0, 2]),
        ({"a": [datetime.date(2020, 1, day) for day in (1, 2, 1)]}, [0, 1]),
        ({"a": [None, None]}, [0]),
    ],
)
def test_rows_are_the_same_where_their_values_are_equal(inline, columns, kept):
    assert kept_of(inline, columns) == kept


def test_images_go_by_their_contents_and_only_new_files_are_read(inline, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, shade in (("a", 1), ("b", 2), ("c", 1)):
        Image.new("L", (2, 2), shade).save(folder / f"{name}.png")
    assert [row["image"].getpixel((0, 0)) for row in inline.dedup(folder, "image")] == [1, 2]
    Image.new("L", (2, 2), 3).save(folder / "aa.png")
    kept = inline.dedup(folder, "image")
    assert ([row["image"].getpixel((0, 0)) for row in kept], steps(kept)) == (
        [1, 3, 2],
        [("hash_rows", 1, 3)],
    )

    paths = mapper.load({"image": [str(folder / f"{name}.png") for name in "abc"]}).cast_column(
        "image", mapper.Image()
    )
    assert len(inline.dedup(paths, "image")) == 2
    Image.new("L", (2, 2), 9).save(folder / "c.png")
    assert len(inline.dedup(paths, "image")) == 3


@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 2**63, 2**63 + 5]), st.integers(0, 2)), min_size=1, max_size=20)
)
def test_keys_that_share_their_highest_bits_are_told_apart(keys):
    later, first = _repeats(np.array(keys, np.uint64))
    expected = {row: keys.index(key) for row, key in enumerate(keys) if keys.index(key) < row}
    assert dict(zip(later.tolist(), first.tolist(), strict=True)) == expected


def test_keys_past_the_memory_limit_go_in_parts_even_if_most_are_one(make_pool, tmp_path):
    random = np.random.default_rng(0)
    values = random.integers(0, 30_000, 80_000) * (random.random(80_000) < 0.5)
    pool = make_pool(workers=0, durable=False, memory_limit="1MB")
    assert kept_of(pool, {"a": values}) == firsts(values.tolist())
    assert sum(files_in(tmp_path / "cache").values()) < (16 + 8) * len(values)


def test_the_stored_order_is_checked_and_outlasts_the_cache(inline, tmp_path):
    data = mapper.load({"a": np.arange(20_000) // 2})
    kept = inline.dedup(data, "a")
    [stored] = (tmp_path / "cache").rglob("order.indices")
    written_at = stored.stat().st_mtime_ns
    assert (len(inline.dedup(data, "a")), stored.stat().st_mtime_ns) == (10_000, written_at)
    intact = stored.read_bytes()
    for damaged in (b"", intact[:-8], b"\1" + intact[1:]):
        stored.unlink()
        stored.write_bytes(damaged)
        assert inline.dedup(data, "a")[:2] == {"a": [0, 1]}
    for entry in upkeep.survey_cache(tmp_path / "cache")[0]:
        upkeep.remove(entry)
    assert (stored.parent.exists(), list(kept["a"])) == (False, list(range(10_000)))


def test_a_new_file_anywhere_costs_only_its_rows_and_no_row_is_stored(inline, tmp_path):
    (folder := tmp_path / "in").mkdir()
    for name, rows in (("a", range(300)), ("c", range(200, 555))):
        pq.write_table(
            pa.table({"text": [f"{row:1000}" for row in rows], "n": rows}), folder / f"{name}.parquet"
        )
    assert steps(inline.dedup(folder, "text")) == [("hash_rows", 655, 0)]
    pq.write_table(
        pa.table({"text": [f"{row:1000}" for row in (554, 1, 999)], "n": [-1] * 3}), folder / "b.parquet"
    )
    kept = inline.dedup(folder, "text")
    assert (list(kept["n"]), steps(kept)) == (
        [*range(300), -1, -1, *range(300, 554)],
        [("hash_rows", 3, 655)],
    )
    assert sum(files_in(tmp_path / "cache").values()) < 50_000


def test_a_file_that_changes_unseen_is_hashed_again(inline, tmp_path):
    pq.write_table(pa.table({"a": ["x", "y", "x"]}), path := tmp_path / "in.parquet", write_statistics=False)
    assert list(inline.dedup(path, "a")["a"]) == ["x", "y"]
    with replace_unseen(path):
        pq.write_table(pa.table({"a": ["x", "x", "y"]}), path, write_statistics=False)
    assert list(inline.dedup(path, "a")["a"]) == ["x", "y"]


def test_a_later_job_is_the_same_whichever_cache_found_the_rows(make_pool, tmp_path, calls):
    def note(row):
        calls.add(row["a"])

    for cache in ("one", "other"):
        pool = make_pool(workers=0, cache_dir=tmp_path / cache)
        result = pool.map(note, pool.dedup({"a": [1, 1, 2]}, "a").shuffle(0), output=tmp_path / "out")
    assert (sorted(calls.seen()), [step.function for step in result.history]) == (
        [1, 2],
        ["hash_rows", "note"],
    )


def test_each_split_is_taken_on_its_own_and_keeps_its_format(inline):
    data = mapper.load({"a": [1, 1]}).with_format("numpy")
    kept = inline.dedup({"train": data, "test": data}, "a")
    assert {name: one[:]["a"].tolist() for name, one in kept.items()} == {"train": [1], "test": [1]}


def words(seed, count):
    return [f"w{number}" for number in random.Random(seed).choices(range(10**6), k=count)]


def similarity(one, other):
    one, other = ({tuple(text[at : at + 5]) for at in range(len(text) - 4)} for text in (one, other))
    return len(one & other) / len(one | other)


def test_near_copies_go_and_distant_ones_stay_in_memory_and_in_parts(inline, make_pool):
    documents, alike = [words(seed, 60) for seed in range(1200)], []
    for row, original in enumerate(documents[:1200]):
        changed = row % 30
        documents.append(original[: 60 - changed] + words(-row - 1, changed))
        alike.append(similarity(original, documents[-1]))
    columns = {"text": [" ".join(document) for document in documents]}
    kept = kept_of(inline, columns, near=0.8)
    is_kept, alike = np.isin(np.arange(1200, 2400), kept), np.array(alike)
    assert kept[:1200] == list(range(1200))
    assert (is_kept[alike > 0.9].mean() < 0.01, is_kept[alike < 0.6].all()) == (True, True)
    assert kept_of(make_pool(workers=0, memory_limit="1MB"), columns, near=0.8) == kept
    assert len(kept_of(inline, columns, near=0.15)) == 1200


def test_no_chain_of_small_edits_joins_unlike_rows(inline):
    stream = words(0, 1200)
    documents = [stream[start : start + 200] for start in range(0, 1000, 2)]
    kept = kept_of(inline, {"text": list(map(" ".join, documents))}, near=0.8)
    for row, document in enumerate(documents):
        closest = max((similarity(document, documents[one]) for one in kept if one < row), default=0)
        assert closest < 0.92 if row in kept else closest > 0.65
    start = kept_of(inline, {"text": list(map(" ".join, documents[:333]))}, near=0.8)
    assert start == [row for row in kept if row < 333]


def test_copies_are_found_among_many_rows_of_one_template(inline):
    template = words(0, 150)
    pages = [template + words(row, 50) for row in range(1, 401)]
    copies = [[*page[:-2], "and", "more"] for page in pages]
    kept = kept_of(inline, {"text": list(map(" ".join, pages + copies))}, near=0.8)
    assert kept == list(range(400))


def test_short_texts_are_near_only_with_the_same_words(inline):
    texts = ["a b c", " a  b\u00a0c\n", "a b", "A b c", "", None, "a b c d e", "a b c d e f", "é ü"]
    assert kept_of(inline, {"text": texts}, near=0.8) == [0, 2, 3, 4, 6, 7, 8]
    assert kept_of(inline, {"q": ["a b", "a b", "a b"], "a": ["c", "d", "c"]}, near=1) == [0, 1]


def test_near_hashes_only_new_rows_of_a_result_and_none_for_another_threshold(inline):
    def cleaned(rows):
        return inline.map(lambda row: {"text": row["text"].lower()}, {"text": [f"Row {row}" for row in rows]})

    inline.dedup(cleaned(range(400)), "text", near=0.8)
    more = cleaned([-1, *range(400), 7])
    kept = inline.dedup(more, "text", near=0.8)
    assert (len(kept), steps(kept)[-1]) == (401, ("minhash", 2, 400))
    assert inline.dedup(more, "text", near=0.5).history == kept.history


def test_the_rows_that_stay_can_be_saved(inline, tmp_path):
    kept = inline.dedup({"a": np.arange(150_000) // 2}, "a").save(tmp_path / "out")
    assert np.array_equal(kept.to_arrow()["a"], np.arange(75_000))
    assert [step.function for step in kept.history] == ["hash_rows"]
