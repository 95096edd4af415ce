"""What a pool lends each of its jobs, and how their workers are set up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..config import Config
from ..errors import OptionError
from ..progress.displays import Display
from ..store.documents import StoredJob
from ..task.calling import prepare
from ..task.spec import Payload
from ..workers import gpus
from ..workers.inline import InlineExecutor
from ..workers.launcher import Launcher
from ..workers.protocol import Executor
from ..workers.relay import Replayer
from ..workers.slots import Slots
from ..workers.supervisor import LocalExecutor, WorkerSpec

_TASK_MODULES = ("mapper.task.tasks",)
_SLOW_IMPORTS = ("pandas", "pyarrow.compute", "pyarrow.parquet", "numpy.random", "PIL.Image", "asyncio")
_WORKER_ENVIRONMENT = {
    # A thread in the template would rule out forking.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # One heap for Python, NumPy and Arrow: what one frees, the others use again.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


@dataclass(frozen=True)
class Code:
    """A job's function: as stored for workers, and as the caller holds it, if it does."""

    stored: StoredJob
    shipped_classes: tuple[type, ...] = ()
    payload: Payload | None = None


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.workers = max(config.workers, 1)
        self._rank_environments: list[dict[str, str]] = []
        if config.gpus_per_worker:
            self._rank_environments = _share_gpus(config)
            self.workers = min(self.workers, len(self._rank_environments))
        self.launcher = Launcher(self.workers, _WORKER_ENVIRONMENT)
        self._slots = Slots(self.workers)

    def runs_inline(self, code: Code) -> bool:
        """A stored function never does: rebuilding it would overwrite the caller's own modules."""
        return not self.config.workers and code.payload is not None

    def executor(
        self,
        code: Code,
        function_path: Path | None,
        timeout: float | None,
        display: Display,
        on_pause: Callable[[], bool],
    ) -> Executor:
        """Without `function_path`, for tasks that do not call the function."""
        if self.runs_inline(code):
            return InlineExecutor(lambda: prepare(code.payload) if function_path else None, on_pause)
        stored, limit = code.stored, self.config.memory_limit
        # A library may look for devices as it is imported, which must then be in the worker.
        can_preload = function_path is not None and not self._rank_environments
        spec = WorkerSpec(
            start_method=self.config.start_method,
            preload=(*_TASK_MODULES, *(stored.modules if can_preload else ())),
            preload_once_used=_SLOW_IMPORTS,
            payload_path=str(function_path) if function_path else None,
            prepare=prepare,
            shipped_classes=code.shipped_classes,
            import_path=stored.import_path if code.payload is None else (),
            working_folder=stored.working_folder,
            rank_environments=self._rank_environments,
            memory_limit_bytes=None if limit == "auto" else int(limit),
            timeout_seconds=timeout,
        )
        return LocalExecutor(
            self.launcher, self._slots, spec, Replayer(display.make_way, code.shipped_classes)
        )


def _share_gpus(config: Config) -> list[dict[str, str]]:
    devices = gpus.visible_devices()
    if not (environments := gpus.environments(devices, config.gpus_per_worker)):
        found = f"only {len(devices)}" if devices else "none"
        raise OptionError(
            f"gpus_per_worker={config.gpus_per_worker:g}, but this process can see {found}. "
            f"Check {gpus.VARIABLE} and `nvidia-smi`, or lower the setting."
        )
    return environments
