"""Apache's own Arrow and Parquet test files, where a copy lies beside the checkout."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import PUBLIC_FILES, slow

import mapper

FILES = sorted(PUBLIC_FILES.glob("*/*"))
ABSENT = pytest.mark.skip(
    reason=f"Apache's arrow-testing and parquet-testing files are not in {PUBLIC_FILES}"
)


def read_with_pyarrow(path):
    if path.suffix == ".parquet":
        return pq.read_table(path)
    return (pa.ipc.open_stream if path.suffix == ".stream" else pa.ipc.open_file)(path).read_all()


def assert_same(found, expected):
    # Arrow's own file format renames the entries of a map.
    first, second = (pa.ipc.read_schema(table.schema.serialize()) for table in (found, expected))
    assert first.equals(second, check_metadata=True)
    for name in expected.column_names:
        # `equals` holds that NaN is not NaN, and that dictionaries must match entry for entry.
        assert found[name].equals(expected[name]) or repr(found[name].to_pylist()) == repr(
            expected[name].to_pylist()
        )


@pytest.mark.parametrize(
    "path", FILES or [pytest.param(PUBLIC_FILES, marks=ABSENT)], ids=lambda path: path.name
)
@pytest.mark.parametrize("has_workers", [False, slow(True)], ids=["inline", "workers"])
def test_a_file_comes_through_a_map_unchanged(shardings, path, has_workers):
    if path.stem == "duplicate_fieldnames":
        with pytest.raises(mapper.InputError, match="two columns named 'ints'"):
            mapper.load(path)
        return
    if path.stem == "int96_from_spark":
        # Spark's own arithmetic overflowed on its last value, of the year 290000.
        with pytest.warns(UserWarning, match="outside the years 0 to 9999") as caught:
            years = [one.year for one in mapper.load(path)[:4]["a"]]
        assert (years, len(caught)) == ([2024, 2024, 9999, 2024], 1)
        return
    expected, data = read_with_pyarrow(path), mapper.load(path)
    assert_same(data.to_arrow(), expected)
    assert repr(data).startswith(f"Dataset: {len(expected):,} row")
    added = pa.field("added", pa.int64())
    for pool, fn, options in [
        (
            shardings[0 if has_workers else 1],
            lambda batch, rows: {"added": rows},
            {"batched": True, "batch_size": 7},
        ),
        (shardings[1], lambda row, index: {"added": index}, {}),
        (shardings[2], lambda row, index: {"added": index}, {}),
        (
            shardings[1],
            lambda table, rows: table.append_column(added, [rows]),
            {"batched": True, "format": "arrow"},
        ),
    ]:
        result = pool.map(fn, data, with_indices=True, cache=False, schema=pa.schema([added]), **options)
        assert_same(
            result.to_arrow(), expected.append_column(added, pa.array(range(len(expected)), pa.int64()))
        )
