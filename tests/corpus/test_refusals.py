"""A wrong call, or an empty input, is answered before anything is started or written."""

import numpy as np
import psutil
import pyarrow as pa
import pytest

import mapper

DATA = {
    "text": ["a"],
    "n": [1],
    "ids": pa.array([[1]], pa.list_(pa.uint8())),
    "words": [["a"]],
    "info": [{"a": 1}],
}
REFUSALS = {
    "pool.dedup(ds, 'txt')": "dedup names 'txt', but the dataset has no such column. Did you mean 'text'?",
    "pool.dedup(ds, [])": "dedup takes a column's name, or a list",
    "pool.dedup('text', ds)": "text",
    "pool.dedup(ds, 'text', near=80)": "above 0 and up to 1",
    "pool.dedup(ds, 'text', near=0)": "above 0 and up to 1",
    "pool.dedup(ds, 'text', near=True)": "above 0 and up to 1",
    "pool.dedup(ds, 'ids', near=0.8)": "near compares texts, and column 'ids'",
    "pool.dedup({'train': ds, 'test': ds.remove_columns('n')}, 'n')": "no such column",
    "ds.sort('m')": "sort names 'm'",
    "ds.sort(['n', 'n'])": "a list of different ones",
    "ds.sort('ids')": "'ids' is of type list<item: uint8>, whose values have no order",
    "ds.sort(['n', 'info'])": "have no order",
    "ds.cast_column('text', mapper.Json()).sort('text')": "have no order",
    "ds.cast_column('text', mapper.Image()).sort('text')": "have no order",
    "ds.sort('n', reverse='desc')": "True or False, or one for each column",
    "ds.sort('n', reverse=[True, False])": "True or False, or one for each column",
    "pool.pack(ds, 'id', 4)": "Did you mean 'ids'?",
    "pool.pack(ds, 'text', 4)": "Tokenise it first",
    "pool.pack(ds, 'words', 4)": "a list of numbers in each row",
    "pool.pack({'ids': [np.ones((1, 1))]}, 'ids', 4)": "a list of numbers in each row",
    "pool.pack(ds.rename_columns({'ids': 'seq_lengths'}), 'seq_lengths', 4)": "Rename yours",
    "pool.pack(ds, 'ids', 0)": "length must be a whole number from 1",
    "pool.pack(ds, 'ids', 4, separator=256)": "separator is 256 for column 'ids', which holds uint8",
    "pool.pack(ds, 'ids', 4, separator=[1, 2])": "Give one number",
    "pool.pack(ds, 'ids', 4, separator={'id': 1})": "needs a value for each of ['ids']",
    "pool.pack(ds, 'ids', 4, last=-100)": "last is -100 for column 'ids'",
    "pool.pack(ds, 'ids', 4, last=None)": "last is None",
    "pool.pack(ds, 'ids', 4, last='pad')": "'keep', 'drop' or a padding id",
    "pool.pack(ds, 'ids', 4, last='drop', split=False)": "any row may be short",
    "mapper.mix([ds, ds], [1, 0], 0)": "numbers above 0",
    "mapper.mix([ds, ds], [1, -1], 0)": "numbers above 0",
    "mapper.mix([ds, ds], [1, float('nan')], 0)": "numbers above 0",
    "mapper.mix([ds, ds], 0.5, 0)": "a list of numbers",
    "mapper.mix([ds, ds], [1], 0)": "a weight for each dataset, and has 1 for 2",
    "mapper.mix([], [], 0)": "mix takes a list of one or more datasets",
    "mapper.mix([ds, ds.select([])], [1, 1], 0)": "dataset 1 of the mix has no rows",
    "mapper.mix([ds], [1], None)": "seed must be a whole number",
    "mapper.mix([ds], [1], 0, rows=-1)": "rows must be a whole number",
    "ds.for_rank(2, 2)": "rank must be a whole number from 0 to 1",
    "ds.for_rank(0, 0)": "world_size must be a whole number of at least 1",
    "ds.for_rank(0, 1, start=2)": "start must be a whole number from 0 to 1",
    "ds.to_parquet(out, max_file_size=500)": "in bytes unless it has a unit",
    "ds.to_parquet(out, max_file_size='big')": "such as '500MB'",
    "ds.to_parquet(out, max_file_size='1kB')": "the schema alone takes",
    "ds.to_parquet(out, compression='zst')": "Did you mean 'zstd'?",
}


@pytest.fixture
def names(pool, tmp_path):
    before = set(psutil.Process().children())
    yield {"mapper": mapper, "np": np, "pool": pool, "ds": mapper.load(DATA), "out": tmp_path / "out"}
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize("call", REFUSALS)
def test_a_wrong_call_names_its_cause(names, tmp_path, call):
    with pytest.raises(mapper.MapperError) as caught:
        eval(call, names)
    assert REFUSALS[call] in str(caught.value)
    assert [path for path in tmp_path.rglob("*") if path != names["out"]] == []


@pytest.mark.parametrize(
    "call",
    ["pool.dedup(ds, 'n')", "pool.dedup(ds, 'text', 0.8)", "ds.sort('n')", "ds.for_rank(1, 2, seed=0)"],
)
def test_no_rows_give_no_rows(names, call):
    result = eval(call, names | {"ds": names["ds"].select([])})
    assert (list(result), result.schema) == ([], names["ds"].schema)


@pytest.mark.parametrize("split", [True, False])
def test_no_documents_give_no_rows_of_the_packed_types(names, split):
    packed = names["pool"].pack(names["ds"].select([]), "ids", 4, split=split)
    assert (list(packed), packed.features) == (
        [],
        {"ids": pa.list_(pa.uint8()), "seq_lengths": pa.list_(pa.int32())},
    )
