"""This project, with default settings."""

from mapper import Pool, load

from .common import ARROW_FILE, WORKERS, write_arrow_file

prepare = write_arrow_file


def run(workload, inputs, output):
    with Pool(workers=WORKERS) as pool:
        pool.map(workload.fn, load(inputs / ARROW_FILE), batched=workload.batched, output=output)
    return sorted(output.glob("*.arrow"))
