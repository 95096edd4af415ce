"""`Json`, `ClassLabel` and Hugging Face's features and formats, read and declared."""

import json
import pickle
import warnings

import datasets
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, returning
from hypothesis import given
from hypothesis import strategies as st

import mapper

needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this `datasets` has no Json")
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.sampled_from(["", "1", "é", "{}"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner, max_size=3),
    max_leaves=6,
)
ANIMALS = mapper.ClassLabel(["cat", "dog"])


@pytest.fixture(scope="module")
def inline(shardings):
    return shardings[2]


@given(st.lists(JSON_VALUES, min_size=1, max_size=4))
def test_any_json_value_comes_back_as_it_was(inline, values):
    schema = {"v": mapper.Json(), "inner": {"all": [mapper.Json()]}}
    rows = [{"v": value, "inner": {"all": [value, value]}} for value in values]
    made = inline.map(lambda row: rows[row["x"]], numbers(len(rows)), schema=schema, remove_columns="x")
    read = inline.map(lambda row: {"seen": repr(row["v"]) + repr(row["inner"])}, made)
    assert repr(list(made)) == repr(rows) == repr(list(mapper.load(rows, schema=schema)))
    assert read["seen"] == [repr(row["v"]) + repr(row["inner"]) for row in rows]
    assert read.features == {**schema, "seen": pa.string()}


@needs_json
def test_a_hugging_face_json_column_is_given_decoded_and_stays_one(mapped, tmp_path):
    features = datasets.Features(
        {"meta": datasets.Json(), "chat": datasets.List({"content": datasets.Json()})}
    )
    rows = [
        {"meta": {"a": 1}, "chat": [{"content": "hi"}]},
        {"meta": {"b": "x", "c": 2}, "chat": [{"content": [{"type": "image"}]}]},
    ]
    theirs = datasets.Dataset.from_list(rows, features=features)

    def fn(row):
        if "a" in row["meta"]:
            row["chat"].append({"content": 7})
        return {"n": len(row["meta"])}

    result = mapped(fn, theirs)
    assert (result["n"], result[0]["chat"], result[1]) == (
        [1, 2],
        [{"content": "hi"}, {"content": 7}],
        {**rows[1], "n": 2},
    )
    assert list(result.to_hf()) == list(result)
    assert mapped(lambda batch: {"n": list(map(len, batch["meta"]))}, theirs, batched=True)["n"] == [1, 2]
    for format in ("arrow", "pandas", "polars"):
        assert list(mapped(lambda batch: batch, theirs, batched=True, format=format)) == rows
    assert list(mapped(lambda row: [row], theirs, "flat_map")) == rows
    assert mapped(lambda row: {"meta": b"raw"}, theirs).features["meta"] == pa.binary()
    assert '{"a":1}' in repr(result)


def test_json_text_stays_text_until_it_is_cast(mapped, refused):
    texts = pa.table({"v": pa.array(['{"a": 1}', None], pa.json_()), "s": ["[1]", "plain"]})
    assert mapped(lambda row: {"t": row["v"]}, texts)["t"] == ['{"a": 1}', None]
    data = mapper.load(texts)
    assert data.cast_column("v", mapper.Json())["v"] == [{"a": 1}, None]
    assert data.cast_column("v", mapper.Json()).cast_column("v", pa.json_())["v"] == ['{"a": 1}', None]
    assert data.cast_column("s", mapper.Json())[0]["s"] == [1]
    with pytest.raises(mapper.SchemaError, match="'plain' is not JSON"):
        data.cast_column("s", mapper.Json())[1]
    for value, words in (({1: 2}, "key 1"), ([b"x"], "JSON has no bytes")):
        refused(*returning("ok", value), "row 1", words, schema={"v": mapper.Json()})


def write_lines(path, *values):
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


def test_a_field_of_several_kinds_becomes_json_with_a_warning(tmp_path):
    rows = [{"id": n, "messages": [{"role": "user", "content": "007"}], "spans": []} for n in range(5000)]
    rows.append(
        {"id": 0, "messages": [{"role": "user", "content": [{"type": "text"}]}], "spans": [[0, 4, "X"]]}
    )
    with pytest.warns(UserWarning, match=r"'messages\[\]\.content', 'spans\[\]\[\]': .* kept as Json"):
        data = mapper.load(write_lines(tmp_path / "chat.jsonl", *rows))
    assert list(data) == rows
    assert data.features["messages"].feature == {"role": pa.string(), "content": mapper.Json()}

    paths = [
        write_lines(tmp_path / f"{name}.jsonl", {"v": value}) for name, value in (("a", "1"), ("b", [1]))
    ]
    with pytest.warns(UserWarning, match="kept as Json"):
        assert mapper.load(paths)["v"] == ["1", [1]]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        mixed = write_lines(tmp_path / "mixed.jsonl", {"v": "a"}, {"v": {"b": 1}})
        assert mapper.load(mixed, schema={"v": mapper.Json()})["v"] == ["a", {"b": 1}]
        assert mapper.load(mixed, schema={"v": pa.json_()})["v"] == ['"a"', '{"b":1}']
        (tmp_path / "wrapped.json").write_text('{"version": "1", "data": [{"a": 1}, {"a": 2}]}')
        assert mapper.load(tmp_path / "wrapped.json")["a"] == [1, 2]


def test_a_class_label_takes_names_and_numbers(mapped, refused, tmp_path):
    result = mapped(*returning("dog", 0, -1, None, np.int8(1)), schema={"v": ANIMALS})
    assert (result["v"], result.features["v"]) == ([1, 0, -1, None, 1], ANIMALS)
    assert result.to_hf().features["v"] == datasets.ClassLabel(names=["cat", "dog"])
    assert (ANIMALS.int2str(np.array([1, 0])), ANIMALS.str2int("dog"), ANIMALS.names) == (
        ["dog", "cat"],
        1,
        ["cat", "dog"],
    )
    assert pickle.loads(pickle.dumps(result.features)) == result.features
    for value in (2, -2, "cow", True, 0.5):
        refused(*returning(0, value), "row 1", "class", schema={"v": ANIMALS})
    for value in ([0, 2], np.array([2])):
        refused(*returning(["cat"], value), "row 1", "class", schema={"v": [ANIMALS]})
    for names in ("cat", ["a", "a"], [1], {"a", "b"}):
        with pytest.raises(ValueError, match="ClassLabel"):
            mapper.ClassLabel(names)
    with pytest.raises(ValueError, match="numbered 0 to 1"):
        ANIMALS.int2str(-1)
    (tmp_path / "t.csv").write_text("v,w\ndog,0\ncat,1\n")
    assert list(mapper.load(tmp_path / "t.csv", schema={"v": ANIMALS, "w": ANIMALS})[0].values()) == [1, 0]


@pytest.fixture(params=["theirs", "ours"])
def labelled(request):
    columns = {"label": [0, 1], "tags": [[0], [1, 1]], "x": [0, 1]}
    if request.param == "ours":
        return mapper.load(columns, schema={"label": ANIMALS, "tags": [ANIMALS]})
    label = datasets.ClassLabel(names=["cat", "dog"])
    features = datasets.Features({"label": label, "tags": datasets.List(label), "x": datasets.Value("int64")})
    return mapper.load(datasets.Dataset.from_dict(columns, features))


def test_a_label_column_keeps_its_names_only_while_they_are_true(mapped, labelled):
    kept = mapped(lambda row: {"label": row["x"] - 1, "tags": [0]}, labelled)
    assert kept.features == labelled.features == {"label": ANIMALS, "tags": [ANIMALS], "x": pa.int64()}
    for options in ({}, {"schema": {"label": pa.int64()}}):
        lost = mapped(lambda row: {"label": 5 * row["x"], "tags": [-100 * row["x"]]}, labelled, **options)
        assert lost.features == {"label": pa.int64(), "tags": pa.list_(pa.int64()), "x": pa.int64()}
        assert "ClassLabel" not in str(lost.to_hf().features)
    assert mapper.concat([labelled, {"label": [1]}]).features["label"] == ANIMALS
    assert mapper.concat([labelled, {"label": [7]}]).features["label"] == pa.int64()
    with pytest.raises(mapper.SchemaError, match="different class names"):
        mapper.concat([labelled, labelled.cast_column("label", mapper.ClassLabel(["dog", "cat"]))])


def test_declaring_one_column_leaves_the_others_features(mapped, labelled, make_pool):
    theirs = datasets.ClassLabel(names=["even", "odd"])
    for schema in (
        {"y": theirs},
        datasets.Features({"y": theirs}),
        datasets.Features({"y": theirs}).arrow_schema,
    ):
        result = mapped(lambda row: {"y": ["even", "odd"][row["x"]]}, labelled, schema=schema)
        assert (result["y"], result.features) == (
            [0, 1],
            {**labelled.features, "y": mapper.ClassLabel(theirs.names)},
        )
    cast = labelled.cast_column("x", theirs).cast_column("label", pa.int64()).rename_columns({"tags": "t"})
    assert cast.features == {"label": pa.int64(), "t": [ANIMALS], "x": mapper.ClassLabel(theirs.names)}
    with pytest.raises(mapper.InputError, match="cast_column names 'lable'"):
        labelled.cast_column("lable", ANIMALS)


def test_a_cast_is_a_view_that_pickles_and_resumes(pool, tmp_path):
    view = mapper.load({"v": ["dog", "cat"], "x": [0, 1]}).cast_column("v", ANIMALS).select([1, 0])
    assert pickle.loads(pickle.dumps(view)).select_columns("v")[:] == {"v": [0, 1]}
    with pytest.raises(mapper.MapError) as caught:
        pool.map(lambda row: {"y": row["v"] + (tmp_path / "fixed").stat().st_size}, view)
    (tmp_path / "fixed").touch()
    assert pool.resume(caught.value.path)["y"] == [0, 1]


def test_nested_lists_that_fit_an_array_column_are_stored_in_it(mapped, refused):
    feature = datasets.Array2D((2, 2), "float32")
    data = datasets.Dataset.from_dict(
        {"a": np.zeros((2, 2, 2)), "x": [0, 1]},
        datasets.Features({"a": feature, "x": datasets.Value("int64")}),
    )
    result = mapped(lambda row: {"a": [[1, 2], [3, 4.5]]} if row["x"] else {}, data)
    assert (result[1]["a"].tolist(), result.to_hf().features["a"]) == ([[1, 2], [3, 4.5]], feature)
    refused(lambda row: {"a": [[1, 2, 3]]} if row["x"] else {}, data, "column 'a'")
    assert mapped(*returning([[1, 2], [3, 4]]), schema={"v": feature})[0]["v"].dtype == np.float32


def test_a_hugging_face_format_is_honoured_with_its_options(mapped):
    theirs = datasets.Dataset.from_dict({"v": [[0.1, 0.2]], "n": [3], "text": ["a"]})

    def describe(row):
        return {"seen": str({name: str(getattr(value, "dtype", type(value))) for name, value in row.items()})}

    for options in (
        {"dtype": "float32"},
        {"columns": ["v"], "dtype": "float16"},
        {"columns": ["n"], "output_all_columns": True},
    ):
        formatted = theirs.with_format("numpy", **options)
        expected = {name: str(getattr(one, "dtype", type(one))) for name, one in formatted[0].items()}
        expected = {
            name: str(str) if name == "text" else expected[name]
            for name in theirs.column_names
            if name in expected
        }
        result = mapped(describe, formatted)
        assert result.to_arrow().to_pylist() == [{**theirs[0], "seen": str(expected)}]
        for shown in (mapper.load(formatted), pickle.loads(pickle.dumps(result.remove_columns("seen")))):
            assert describe(shown[0]) == {"seen": str(expected)}
            assert shown.to_hf()[0].keys() == shown[:].keys() == expected.keys()
    with pytest.warns(UserWarning, match="order.*not applied"):
        mapper.load(theirs.with_format("numpy", order="F"))
    result = mapped(
        lambda frame: frame.with_columns(m=pl.col("n") * 2), theirs.with_format("polars"), batched=True
    )
    assert (result[:].to_dicts(), result.schema.field("text").type) == ([{**theirs[0], "m": 6}], pa.string())


def test_polars_categories_go_everywhere(mapped, tmp_path):
    frame = pl.DataFrame(
        {"e": ["a", None, "b"], "c": ["u", "v", "u"], "l": [["u"], [], None]},
        schema={"e": pl.Enum(["b", "a"]), "c": pl.Categorical, "l": pl.List(pl.Categorical)},
    )
    frame.write_ipc(tmp_path / "t.arrow")
    for source in (frame, tmp_path / "t.arrow"):
        result = mapped(lambda row: {"y": row["e"]}, source)
        rows = [{**row, "y": row["e"]} for row in frame.to_dicts()]
        result.to_parquet(tmp_path / "t.parquet")
        assert (
            list(result) == list(result.to_hf()) == pq.read_table(tmp_path / "t.parquet").to_pylist() == rows
        )
        assert list(mapper.load(source).shuffle(0).to_hf().sort("c")["c"]) == ["u", "u", "v"]
    made = mapped(
        lambda batch: batch.with_columns(k=pl.lit("z", pl.Categorical)), frame, batched=True, format="polars"
    )
    assert made["k"] == ["z"] * 3


@pytest.mark.parametrize(
    ("predicate", "options", "words"),
    [
        (lambda batch: [len(text) > 3 for text in batch["text"]], {}, "pass batched=True"),
        (lambda row: (False, "too short"), {}, "a tuple"),
        (lambda row: row["text"].isupper, {}, "a function"),
        (lambda row: (char == "z" for char in row["text"]), {}, "generator"),
        (lambda row: "False", {}, "the text"),
        (lambda row: float("nan"), {}, "NaN"),
        (lambda row: None, {}, "returns nothing"),
        (lambda batch: [text.isupper for text in batch["text"]], {"batched": True}, "a function"),
        (lambda batch: [(False, False) for _ in batch["text"]], {"batched": True}, "several truth values"),
        (lambda row: row["text"].split(), {}, None),
        (lambda row: None if row["text"] == "z" else row["text"], {}, None),
        (lambda row: row["text"] or None, {}, None),
        (lambda batch: np.array([len(text) for text in batch["text"]]), {"batched": True}, None),
    ],
)
def test_an_answer_that_cannot_be_what_was_meant_gives_one_warning(inline, predicate, options, words):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        kept = inline.filter(predicate, {"text": ["ab", "c d"] * 3}, **options)
    assert [words in str(one.message) for one in heard] == [True] * bool(words)
    assert len(kept) == (0 if words == "returns nothing" else 6)
