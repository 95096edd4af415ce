"""Hugging Face `datasets`, on its own format: an Arrow stream, with `Array2D` for tensors."""

from pathlib import Path

import datasets
import pyarrow as pa

from .common import WORKERS, sync, write_batches

STREAM = "input.hf.arrow"


def _with_array_features(batch):
    for index, field in enumerate(batch.schema):
        if isinstance(field.type, pa.FixedShapeTensorType):
            type_ = datasets.Array2D(tuple(field.type.shape), "float32")()
            height, width = field.type.shape
            lines = pa.FixedSizeListArray.from_arrays(batch[index].storage.flatten(), width)
            lists = pa.FixedSizeListArray.from_arrays(lines, height).cast(type_.storage_type)
            batch = batch.set_column(index, field.name, type_.wrap_array(lists))
    return batch


def prepare(workload, rows, inputs):
    write_batches(map(_with_array_features, workload.make_input(rows)), inputs / STREAM, pa.ipc.new_stream)


def opened(workload, path):
    dataset = datasets.Dataset.from_file(str(path))
    return dataset.with_format("numpy") if workload.name == "tensors" else dataset


def run(workload, inputs, output):
    is_cached = any(output.iterdir())
    result = opened(workload, inputs / STREAM).map(
        workload.fn, batched=workload.batched, num_proc=WORKERS, cache_file_name=str(output / "result.arrow")
    )
    paths = [Path(entry["filename"]) for entry in result.cache_files]
    if not is_cached:
        sync(paths)
    return paths
