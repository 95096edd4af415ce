"""What a pool lends each of its jobs, and how their workers are set up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mapper_workers.inline import InlineExecutor
from mapper_workers.messages import WorkerSpec
from mapper_workers.protocol import Executor
from mapper_workers.relay import log_levels

from ..compute.calling import prepare
from ..config import Config
from ..errors import OptionError
from ..plan.signature import Payload
from ..results.documents import StoredJob
from .backends import TASK_MODULES, Backend, LocalBackend

MIN_LIFE_SECONDS = 0.05
"""A fork and its first page faults cost about a third of this."""
_SLOW_IMPORTS = (
    *("pandas", "pyarrow.compute", "pyarrow.fs", "pyarrow.parquet"),
    *("numpy.random", "PIL.Image", "asyncio"),
)


@dataclass(frozen=True)
class Code:
    """A job's function: as stored for workers, and as the caller holds it, if it does."""

    stored: StoredJob
    shipped_classes: tuple[type, ...] = ()
    payload: Payload | None = None


def _backend_for(config: Config) -> Backend:
    if config.backend == "local" or not config.workers:
        return LocalBackend(config)
    try:
        from .ray_backend import RayBackend
    except ModuleNotFoundError as error:
        if error.name != "ray":
            raise
        raise OptionError("backend='ray' needs Ray, which is not installed: pip install ray") from None
    return RayBackend(config)


class Runtime:
    def __init__(self, config: Config) -> None:
        self.backend = _backend_for(config)
        is_sized_by_cluster = self.backend.is_remote and "workers" not in config.model_fields_set
        self.config = (
            config.model_copy(update={"workers": self.backend.workers}) if is_sized_by_cluster else config
        )

    def runs_inline(self, code: Code) -> bool:
        """A stored function never does: rebuilding it would overwrite the caller's own modules."""
        return not self.config.workers and code.payload is not None

    def inline_executor(self, code: Code, calls_function: bool, on_pause: Callable[[], bool]) -> Executor:
        return InlineExecutor(lambda: prepare(code.payload) if calls_function else None, on_pause)

    def worker_spec(self, code: Code, function_path: str | None, timeout: float | None) -> WorkerSpec:
        """Without `function_path`, for tasks that do not call the function."""
        stored, limit = code.stored, self.config.memory_limit
        return WorkerSpec(
            start_method=self.config.start_method,
            preload=(*TASK_MODULES, *(stored.modules if function_path else ())),
            preload_once_used=_SLOW_IMPORTS,
            payload_path=function_path,
            prepare=f"{prepare.__module__}:{prepare.__name__}",
            log_levels=log_levels(),
            import_path=stored.import_path if code.payload is None else (),
            working_folder=stored.working_folder,
            memory_limit_bytes=None if limit == "auto" else int(limit),
            timeout_seconds=timeout,
            min_life_seconds=MIN_LIFE_SECONDS if self.config.shard_size == "auto" else 0.0,
        )
