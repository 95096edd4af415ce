"""Daft's native runner: from a mapped Arrow file, which it takes faster than Parquet, to plain Parquet."""

import daft
import daft.pickle
import daft.udf.execution
import pyarrow as pa
from pydantic import BaseModel  # noqa: F401

from .common import WORKERS, mapped_table, sync, write_arrow_file

# By default a batch has 131,072 rows, which leaves the second worker idle and the writer waiting.
ROWS_A_BATCH = {"rows": 10_000, "tokens": 1000, "tensors": 4, "audio": 20, "skew": 100, "tiny": 500}

prepare = write_arrow_file
pa.array([0])  # Imports pandas. Like the unused imports above, Daft would do it on the clock.
daft.set_runner_native(num_threads=WORKERS)


def _new_columns(workload, use_process):
    """An expression for all that the function returns. Daft's functions take and give values, not rows."""
    fn, reads = workload.fn, workload.reads
    types = {name: daft.DataType.from_arrow_type(type_) for name, type_ in workload.returns.items()}
    columns = [daft.col(name) for name in reads]
    if len(types) > 1:

        @daft.func(return_dtype=daft.DataType.struct(types), use_process=use_process, unnest=True)
        def of_values(*values):
            return fn(dict(zip(reads, values, strict=True)))

        return of_values(*columns)

    [read], [(name, arrow_type)] = reads, workload.returns.items()

    def of_value(value):
        return fn({read: value})[name]

    def of_series(series):
        # Arrow converts lists over twice as fast as Daft does.
        return pa.array(fn({read: series.to_pylist()})[name], arrow_type)

    decorator, call = (daft.func.batch, of_series) if workload.batched else (daft.func, of_value)
    return decorator(return_dtype=types[name], use_process=use_process)(call)(*columns).alias(name)


def run(workload, inputs, output, use_process):
    frame = daft.from_arrow(mapped_table(inputs)).into_batches(ROWS_A_BATCH[workload.name])
    kept = [name for name in frame.column_names if name not in workload.returns]
    frame.select(*kept, _new_columns(workload, use_process)).write_parquet(output, compression="none")
    paths = sorted(output.glob("*.parquet"))
    sync(paths)
    return paths
