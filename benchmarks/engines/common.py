"""What the engines share."""

import os

import pyarrow as pa

WORKERS = 2
ARROW_FILE = "input.arrow"


def write_arrow_file(workload, rows, inputs):
    path = inputs / ARROW_FILE
    if not path.exists():
        write_batches(workload.make_input(rows), path, pa.ipc.new_file)


def mapped_table(inputs):
    return pa.ipc.open_file(pa.memory_map(str(inputs / ARROW_FILE))).read_all()


def write_batches(batches, path, new_writer):
    first = next(batches)
    with new_writer(str(path), first.schema) as writer:
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)
    sync([path])


def sync(paths):
    for path in [*paths, *{path.parent for path in paths}]:
        fd = os.open(path, os.O_RDONLY)
        os.fsync(fd)
        os.close(fd)
