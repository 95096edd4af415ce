"""What a pool lends each of its jobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ..config import Config
from ..progress.displays import Display
from ..workers.inline import InlineExecutor
from ..workers.launcher import Launcher
from ..workers.protocol import Executor
from ..workers.relay import Replayer
from ..workers.slots import Slots
from ..workers.supervisor import LocalExecutor, WorkerSpec

_WORKER_ENVIRONMENT = {
    # A thread in the template would rule out forking.
    "JE_ARROW_MALLOC_CONF": "background_thread:false",
    # One heap for Python, NumPy and Arrow: what one frees, the others use again.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}


class Runtime:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.workers = max(config.workers, 1)
        self.launcher = Launcher(self.workers, _WORKER_ENVIRONMENT)
        self._slots = Slots(self.workers)

    def executor(self, code: Code, display: Display, on_pause: Callable[[], bool]) -> Executor:
        if code.runs_inline:
            return InlineExecutor(code.payload, on_pause)
        return LocalExecutor(
            self.launcher, self._slots, code.spec, Replayer(display.make_way, code.spec.shipped_classes)
        )


@dataclass(frozen=True)
class Code:
    """The function, as workers load it and as the caller holds it."""

    spec: WorkerSpec
    payload: object = None
    runs_inline: bool = False
