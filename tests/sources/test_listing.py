"""No data file is left out, and nothing else is taken in, without a word. Folders, globs and lists agree."""

import datetime
import json
import pickle
import sys
import warnings
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mapper

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def write(name, *values, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if ".json" in name:
        Path(name).write_text("".join(json.dumps({"n": one}) + "\n" for one in values))
    else:
        pq.write_table(pa.table({"n": values, **columns}), name)
    return name


def loaded(source, load=lambda source: list(mapper.load(source)["n"])):
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        return load(source), " ".join(str(one.message) for one in heard)


def splits_of(source):
    return {name: list(one["n"]) for name, one in mapper.load_splits(source).items()}


def test_folders_of_parts_are_read_like_files():
    for number, name in enumerate(["a.parquet/part-0.parquet", "b.parquet/part-00000", "c.parquet"]):
        write(f"data/{name}", *range(4 * number, 4 * number + 4))
    write("data/a.parquet/_temporary/0/part-1.parquet", -1)
    Path("data/a.parquet/_SUCCESS").touch()
    for source in (
        "data/*.parquet",
        "data",
        "data/*",
        "data/**",
        "data/**/*",
        [f"data/{name}.parquet" for name in "abc"],
    ):
        assert mapper.load(source)["n"] == list(range(12)), source


@pytest.mark.parametrize("source", ["data", "data/*", "data/**/*"])
def test_what_is_plainly_no_data_is_passed_over_and_the_rest_is_named(source):
    write("data/1.jsonl", 1)
    for name in (
        "README.md",
        "logo.png",
        "notes.txt",
        "_SUCCESS",
        "._1.jsonl",
        "1.jsonl.crc",
        "dataset_info.json",
    ):
        Path("data", name).write_text("{}")
    write("data/.ipynb_checkpoints/1.jsonl", -1)
    assert loaded(source) == ([1], "")
    for name in ("_2.jsonl", "3.jsonl.part", "4.json.orc", "_old/5.jsonl"):
        write(f"data/{name}", -1)
        rows, said = loaded(source)
        assert (rows, name.partition("/")[0] in said) == ([1], True)
    Path("data/stats.json").write_text('{"rows": 1, "made_by": "me"}')
    assert "stats.json has the columns ['rows', 'made_by']" in loaded(source)[1]


def test_a_pattern_says_when_it_leaves_a_folder_out_and_takes_hidden_names_that_it_spells():
    write("data/1.parquet", 1)
    write("data/old/2.parquet", 2)
    write("data/_3.parquet", 3)
    rows, said = loaded("data/*")
    assert (rows, "data/old" in said, mapper.load("data/_*.parquet")["n"]) == ([1], True, [3])


def test_files_that_name_no_split_are_not_left_out_silently():
    for number, name in enumerate(["cats", "dogs", "train_stations", "test_tubes"]):
        write(f"data/{name}.jsonl", number)
    splits, said = loaded("data", splits_of)
    assert (splits, "data/cats.jsonl, data/dogs.jsonl" in said) == ({"test": [3], "train": [2]}, True)
    assert sorted(mapper.load("data/*.jsonl")["n"]) == [0, 1, 2, 3]


def test_partition_columns_are_read(pool):
    folders = [
        "year=2024/lang=de/zip=007",
        "year=2024/lang=a%2Fb/zip=7",
        "year=2025/lang=__HIVE_DEFAULT_PARTITION__/zip=8",
    ]
    files = sorted(
        write(f"data/{folder}/part-0.parquet", number, number) for number, folder in enumerate(folders)
    )
    rows = [(1, 2024, "a/b", "7"), (0, 2024, "de", "007"), (2, 2025, None, "8")]
    rows = [dict(zip(("n", "year", "lang", "zip"), row, strict=True)) for row in rows for _ in range(2)]
    for source in (
        "data",
        "data/**/*.parquet",
        "data/*/*/*/*",
        "data/*",
        files,
        ["data/year=2024", "data/year=2025"],
    ):
        assert list(mapper.load(source)) == rows, source
    assert list(mapper.load(files[:2])) == rows[:4]
    assert (mapper.load(files[0]).column_names, mapper.load("data/year=2024").column_names) == (
        ["n"],
        ["n", "lang", "zip"],
    )
    data = pickle.loads(pickle.dumps(mapper.load("data", columns=["lang"])))
    assert data[[5, 2]] == {"lang": [None, "de"]}
    assert mapper.load("data", schema={"year": pa.string()})[0]["year"] == "2024"
    with pytest.raises(mapper.MapError) as caught:
        pool.map(lambda row: {"y": row["year"] + Path("fixed").stat().st_size}, "data")
    Path("fixed").touch()
    assert pool.resume(caught.value.path)["y"] == [row["year"] for row in rows]


CARD = """---
configs:
- config_name: raw
  data_files: data/raw-*.parquet
- config_name: clean
  {}
  data_files:
  - split: train
    path: data/clean-train.parquet
  - split: dev
    path: [data/clean-dev.parquet]
---
# A card
"""


def test_a_card_s_default_config_is_the_one_loaded():
    for number, name in enumerate(["raw-train", "clean-train", "clean-dev"]):
        write(f"repo/data/{name}.parquet", number)
    Path("repo/README.md").write_text(CARD.format("default: true"), newline="\r\n")
    assert splits_of("repo") == {"train": [1], "dev": [2]}
    write("repo/data/extra.parquet", 3)
    assert "extra.parquet: no config" in loaded("repo", splits_of)[1]
    Path("repo/README.md").write_text(CARD.format(""))
    with pytest.raises(mapper.InputError, match=r"configs \['raw', 'clean'\], and no default"):
        mapper.load("repo")


def test_a_pandas_index_that_is_only_in_the_metadata(pool):
    frame = pd.DataFrame({"n": [1, 2, 3]}, pd.RangeIndex(100, 103, name="doc_id"))
    frame.to_parquet("a.parquet")
    frame.set_index(frame.index * 2).to_parquet("b.parquet")
    data = mapper.load("*.parquet")
    assert data["doc_id"] == pool.map(lambda row: None, data)["doc_id"] == [100, 101, 102, 200, 202, 204]
    assert (data[[4, 1]]["doc_id"], data[2]["doc_id"]) == ([202, 101], 102)
    assert mapper.load(pa.Table.from_pandas(frame))["doc_id"] == [100, 101, 102]
    data.to_parquet("again.pq")
    assert list(mapper.load("again.pq")) == list(data)
    frame.reset_index(drop=True).to_parquet("a.parquet")
    assert mapper.load("a.parquet").column_names == ["n"]


def test_int96_times_far_from_today():
    times = [datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1), datetime.datetime(2020, 1, 1)]
    for name, part in (("far", times[:2]), ("near", times[2:])):
        table = pa.table({"t": part, "inner": [{"all": [one, None]} for one in part]})
        pq.write_table(table, f"{name}.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert list(mapper.load("*.parquet")) == [{"t": one, "inner": {"all": [one, None]}} for one in times]
    assert mapper.load("near.parquet").schema.field("t").type == pa.timestamp("ns")


def test_a_delta_table_is_read_by_its_log(monkeypatch, pool):
    import deltalake

    deltalake.write_deltalake("table", pa.table({"n": [1, 2, 3], "lang": ["de"] * 3}), partition_by=["lang"])
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "deltalake", None)
        rows, said = loaded("table")
        assert (rows, "pip install deltalake" in said) == ([1, 2, 3], True)
    deltalake.DeltaTable("table").delete("n = 2")
    assert list(mapper.load("table")) == [{"n": 1, "lang": "de"}, {"n": 3, "lang": "de"}]
    assert pool.map(lambda row: None, "table").path == pool.map(lambda row: None, "table").path
    deltalake.write_deltalake("table", pa.table({"n": [0], "lang": ["ar"]}), mode="append")
    assert mapper.load("table")["n"] == [1, 3, 0]
    rows, said = loaded("table/**/*.parquet")
    assert (sorted(rows), "may hold deleted" in said) == ([0, 1, 1, 2, 3, 3], True)
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(mapper.InputError, match=r"may hold deleted.*pip install deltalake"):
        mapper.load("table")


@pytest.mark.slow
def test_a_delta_table_with_mapped_columns():
    import deltalake

    deltalake.write_deltalake(
        "table", pa.table({"n": [1, 2]}), configuration={"delta.columnMapping.mode": "name"}
    )
    assert sorted(mapper.load("table")["n"]) == [1, 2]


@pytest.mark.slow
def test_an_iceberg_table_is_read_by_its_log(monkeypatch):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog("local", uri="sqlite:///catalog.db", warehouse=Path.cwd().as_uri())
    catalog.create_namespace("space")
    table = catalog.create_table("space.table", pa.schema({"n": pa.int64()}))
    table.append(pa.table({"n": [1, 2, 3]}))
    table.delete("n = 2")
    folder = table.location().removeprefix("file://")
    assert mapper.load(folder)["n"] == [1, 3]
    assert "may hold deleted" in loaded(f"{folder}/data/*.parquet")[1]
    monkeypatch.setitem(sys.modules, "pyiceberg", None)
    with pytest.raises(mapper.InputError, match="pip install pyiceberg"):
        mapper.load(folder)


@pytest.mark.slow
def test_a_hudi_table_is_read_by_its_log(monkeypatch):
    """Its library cannot write, so this lays out a copy-on-write table with one file group in two versions."""
    Path("table/.hoodie").mkdir(parents=True)
    Path("table/.hoodie/hoodie.properties").write_text(
        "hoodie.table.name=t\nhoodie.table.type=COPY_ON_WRITE\nhoodie.table.version=6\n"
        "hoodie.timeline.layout.version=1\nhoodie.populate.meta.fields=false\n"
    )
    for instant, values in (("20240101000000000", [1, 2, 3]), ("20240102000000000", [1, 3])):
        write(f"table/{(name := f'a-0_0-1-1_{instant}.parquet')}", *values)
        written = {
            "partitionToWriteStats": {"": [{"fileId": "a-0", "path": name}]},
            "operationType": "UPSERT",
        }
        Path(f"table/.hoodie/{instant}.commit").write_text(json.dumps(written))
    assert mapper.load("table")["n"] == [1, 3]
    monkeypatch.setitem(sys.modules, "hudi", None)
    assert "pip install hudi" in loaded("table")[1]
