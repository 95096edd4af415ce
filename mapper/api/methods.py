"""`map`, `filter` and `flat_map` as methods, on a pool that the process shares."""

import functools
import os
from collections.abc import Callable
from typing import Any

from ..stored import definition_of

SHARED_POOLS = 2
"""One for each of the latest settings. A pool that is let go ends its processes once its jobs are over."""


@functools.lru_cache(maxsize=SHARED_POOLS)
def _shared_pool(config: Any, _pid: int) -> Any:
    return definition_of("Pool")(config)


def shared_pool(config: Any) -> Any:
    return _shared_pool(config, os.getpid())


def _run(
    method: str, fn: Callable[..., Any], dataset: Any, num_proc: int | None, options: dict[str, Any]
) -> Any:
    # Imported only now: a worker that reads a dataset needs none of this.
    from ..config import Config
    from ..validation import whole_number

    config = Config() if num_proc is None else Config(workers=whole_number("num_proc", num_proc, 0))
    return getattr(shared_pool(config), method)(fn, dataset, **options)


class JobMethods:
    def map(self, fn: Callable[..., Any], *, num_proc: int | None = None, **options: Any) -> Any:
        """As `Pool.map`. `num_proc` is the number of workers; 0 runs `fn` in this process."""
        return _run("map", fn, self, num_proc, options)

    def filter(self, fn: Callable[..., Any], *, num_proc: int | None = None, **options: Any) -> Any:
        """As `Pool.filter`, with `num_proc` as in `map`."""
        return _run("filter", fn, self, num_proc, options)

    def flat_map(self, fn: Callable[..., Any], *, num_proc: int | None = None, **options: Any) -> Any:
        """As `Pool.flat_map`, with `num_proc` as in `map`."""
        return _run("flat_map", fn, self, num_proc, options)
