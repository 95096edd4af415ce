"""Polars' streaming engine, from an Arrow file to an Arrow file."""

import os

from .common import ARROW_FILE, WORKERS, sync, write_arrow_file

os.environ["POLARS_MAX_THREADS"] = str(WORKERS)  # Read once, on import.

import polars as pl
import pyarrow as pa

prepare = write_arrow_file
pa.array([0])  # Imports pandas, which Polars' conversions would do on the clock.


def run(workload, inputs, output):
    """Polars' functions take and give values, not rows, so this suits one column in and one out."""
    fn, [read], [(name, arrow_type)] = workload.fn, workload.reads, workload.returns.items()
    type_ = pl.Series(pa.array([], arrow_type)).dtype

    def of_value(value):
        return fn({read: value})[name]

    def of_series(series):
        # Arrow converts lists faster than Polars does.
        return pl.Series(pa.array(fn({read: series.to_list()})[name], arrow_type))

    if workload.batched:
        column = pl.col(read).map_batches(of_series, type_, is_elementwise=True)
    else:
        column = pl.col(read).map_elements(of_value, type_)
    path = output / "result.arrow"
    frame = pl.scan_ipc(inputs / ARROW_FILE).with_columns(column.alias(name))
    frame.sink_ipc(path, compression="uncompressed")
    sync([path])
    return [path]
