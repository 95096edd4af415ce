"""Ray Data: from Parquet files or a mapped Arrow file, to plain Parquet."""

import math

import fsspec  # noqa: F401 (Ray Data would import this and pyarrow.dataset on the clock.)
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import ray.data

from .cluster import cluster
from .common import mapped_table, sync, write_arrow_file

PARQUET_FOLDER = "parquet"
# Enough to share out a costly stretch, and few enough that the cost of a task stays small.
BLOCKS = 16
ROWS_A_BATCH = 1000
# Encoding costs more than the bytes that it saves.
PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}

# The default reader starts eight actors for the footers, and gives each task 128 MiB: often all there is.
ray.data.DataContext.get_current().use_datasource_v2 = False


def prepare(workload, rows, inputs):
    write_arrow_file(workload, rows, inputs)
    folder = inputs / PARQUET_FOLDER
    folder.mkdir()
    table, rows_a_file = mapped_table(inputs), math.ceil(rows / BLOCKS)
    for start in range(0, rows, rows_a_file):
        pq.write_table(table.slice(start, rows_a_file), folder / f"{start:012}.parquet", **PLAIN)
    sync(list(folder.iterdir()))


def setting():
    return cluster("ray.data")


def run(workload, inputs, output, from_parquet):
    fn, reads = workload.fn, workload.reads

    def of_row(row):
        return row | fn(row)

    def of_table(table):
        for name, values in fn(table.select(reads).to_pydict()).items():
            table = table.append_column(name, pa.array(values))
        return table

    if from_parquet:
        dataset = ray.data.read_parquet(str(inputs / PARQUET_FOLDER), override_num_blocks=BLOCKS)
    else:
        dataset = ray.data.from_arrow(mapped_table(inputs), override_num_blocks=BLOCKS)
    if workload.batched:
        result = dataset.map_batches(of_table, batch_size=ROWS_A_BATCH, batch_format="pyarrow")
    else:
        result = dataset.map(of_row)
    result.write_parquet(str(output), **PLAIN)
    paths = sorted(output.glob("*.parquet"))
    sync(paths)
    return paths
