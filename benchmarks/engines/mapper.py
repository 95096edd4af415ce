"""This project, with default settings."""

# All that the caller needs, since imports are off the clock. A run says so if that stops being true.
import mapper.fs.locks  # noqa: F401
from mapper import Pool, load

from .common import ARROW_FILE, WORKERS, write_arrow_file

prepare = write_arrow_file


def map_on(pool, workload, inputs, output):
    pool.map(workload.fn, load(inputs / ARROW_FILE), batched=workload.batched, output=output)
    return sorted(output.glob("*.arrow"))


def run(workload, inputs, output, workers=WORKERS, **settings):
    with Pool(workers=workers, **settings) as pool:
        return map_on(pool, workload, inputs, output)
