"""A loop written for the one job: types known beforehand, two forked processes, Arrow files, fsync."""

import multiprocessing

import numpy as np
import pyarrow as pa

from .common import ARROW_FILE, WORKERS, sync, write_arrow_file

prepare = write_arrow_file
pa.array([0])  # Imports pandas, which must not count against the floor.


def _to_python(column):
    return column.to_numpy_ndarray() if isinstance(column, pa.FixedShapeTensorArray) else column.to_pylist()


def _to_arrow(values, type_):
    if isinstance(type_, pa.FixedShapeTensorType):
        return pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(values))
    return pa.array(values, type_)


def _map_batch(workload, batch):
    given = {name: _to_python(batch[name]) for name in workload.reads}
    if workload.batched:
        returned = workload.fn(given)
    else:
        if len(given) == 1:
            [(name, values)] = given.items()
            results = [workload.fn({name: value}) for value in values]
        else:
            results = [
                workload.fn(dict(zip(given, row, strict=True))) for row in zip(*given.values(), strict=True)
            ]
        returned = {name: [result[name] for result in results] for name in workload.returns}
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return pa.record_batch(
        columns | {name: _to_arrow(returned[name], type_) for name, type_ in workload.returns.items()}
    )


def _work(workload, inputs, path, rank):
    """Takes every other piece, so that a costly stretch is shared. The check does not mind the order."""
    file = pa.ipc.open_file(pa.memory_map(str(inputs / ARROW_FILE)))
    rows_a_piece = {"audio": 10, "skew": 100, "tiny": 500}.get(workload.name, 1000)
    batches = map(file.get_batch, range(file.num_record_batches))
    pieces = (
        batch.slice(start, rows_a_piece) for batch in batches for start in range(0, len(batch), rows_a_piece)
    )
    writer = None
    for index, piece in enumerate(pieces):
        if index % WORKERS == rank:
            result = _map_batch(workload, piece)
            writer = writer or pa.ipc.new_file(str(path), result.schema)
            writer.write_batch(result)
    if writer:
        writer.close()
        sync([path])


def run(workload, inputs, output):
    paths = [output / f"{rank}.arrow" for rank in range(WORKERS)]
    fork = multiprocessing.get_context("fork")
    processes = [
        fork.Process(target=_work, args=(workload, inputs, path, rank)) for rank, path in enumerate(paths)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("a process of the floor failed")
    return [path for path in paths if path.exists()]
