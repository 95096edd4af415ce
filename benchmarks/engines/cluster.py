"""A Ray cluster on this machine, for the engines that need one."""

import contextlib
import importlib
import os
import tempfile
import time

import ray

from .common import WORKERS


@contextlib.contextmanager
def cluster(library):
    """Yields once every Ray worker is up and has imported `library`: neither counts in the time."""

    @ray.remote
    def import_library():
        importlib.import_module(library)
        time.sleep(0.1)  # So that one worker does not take all the calls.
        return os.getpid()

    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        ray.init(
            address="local",
            num_cpus=WORKERS,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            ready = set()
            while len(ready) < WORKERS:
                ready.update(ray.get([import_library.remote() for _ in range(WORKERS)]))
            yield {}
        finally:
            ray.shutdown()
