"""This project, on a pool that has already run another job."""

import contextlib
import tempfile

from mapper import Pool

from ..functions import double_id
from .common import WORKERS, write_arrow_file
from .mapper import map_on

FIRST_JOB_ROWS = 1000

prepare = write_arrow_file


@contextlib.contextmanager
def setting():
    with tempfile.TemporaryDirectory() as folder, Pool(workers=WORKERS) as pool:
        # Another function, input and output: only the pool is shared.
        pool.map(double_id, [{"id": index} for index in range(FIRST_JOB_ROWS)], output=folder)
        yield {"pool": pool}


def run(workload, inputs, output, pool):
    return map_on(pool, workload, inputs, output)
