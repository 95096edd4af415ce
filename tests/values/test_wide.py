"""Rows of thousands of columns."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import shards_of, slow, write_arrow

import mapper
from mapper.values.kinds import field_to_bytes, schema_to_bytes


def wide(columns, rows):
    values = pa.array(np.arange(rows))
    return pa.table({f"c{number}": values for number in range(columns)})


@pytest.mark.parametrize("is_cached", [True, slow(False)])
def test_a_thousand_rows_of_three_thousand_columns_take_a_few_shards(pool, tmp_path, is_cached):
    path = write_arrow(tmp_path / "t.arrow", wide(3000, 1000))
    result = pool.map(lambda row: {"y": row["c7"] + 1}, path, output=None if is_cached else tmp_path / "out")
    assert (result[999]["y"], result[999]["c2999"]) == (1000, 999)
    assert len(shards_of(result.path)) <= 6


def test_a_function_may_overwrite_every_column(make_pool):
    result = make_pool(workers=0).map(lambda row: {key: -value for key, value in row.items()}, wide(1100, 4))
    assert result[3] == {f"c{number}": -3 for number in range(1100)}


@pytest.mark.parametrize("write", [write_arrow, slow(lambda path, table: pq.write_table(table, path))])
def test_more_columns_do_not_mean_more_batches(tmp_path, write):
    def batches(columns):
        write(path := tmp_path / f"{columns}.arrow", wide(columns, 1500))
        return sum(1 for _ in mapper.load(path)._source.batches(0, 1500))

    assert 1 < batches(3000) <= batches(1000) + 1


@pytest.mark.parametrize(
    "type_", [pa.null(), pa.uint8(), pa.float16(), pa.string_view(), pa.date64()], ids=str
)
@pytest.mark.parametrize("options", [{}, {"nullable": False}, {"metadata": {"a": "b"}}], ids=str)
def test_a_fields_remembered_bytes_are_its_own(type_, options):
    options = {} if type_ == pa.null() else options
    assert field_to_bytes(pa.field("x", type_, **options)) == schema_to_bytes(
        pa.schema([pa.field("", type_, **options)])
    )
