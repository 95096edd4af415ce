"""The two places where a pool's workers can run: this machine, and a Ray cluster."""

import dataclasses
import sys
from collections.abc import Callable
from typing import NamedTuple, Protocol

from mapper_workers import gpus
from mapper_workers.launcher import Launcher
from mapper_workers.messages import WorkerSpec
from mapper_workers.protocol import Executor
from mapper_workers.relay import Listener
from mapper_workers.slots import Slots
from mapper_workers.supervisor import LocalExecutor
from mapper_workers.watchdog import Watchdog

from ..config import Config
from ..errors import OptionError
from ..results.documents import StoredJob
from ..results.layout import Layout
from ..sources.source import Source
from .template_settings import TASK_MODULES, TEMPLATE_ENVIRONMENT


class Assignment(NamedTuple):
    """One stage of a job, as a backend needs to know it."""

    spec: WorkerSpec
    stored: StoredJob
    source: Source
    layout: Layout
    most_tasks: int
    listener: Listener
    say: Callable[[str], None]


class Backend(Protocol):
    workers: int
    """The most that run at once. At least 1."""
    is_remote: bool

    def warm_up(self) -> None:
        """Begin what can be done while a job's folder is made ready."""

    def executor(self, assignment: Assignment) -> Executor: ...

    def close(self) -> None: ...


class LocalBackend:
    is_remote = False

    def __init__(self, config: Config) -> None:
        self._rank_environments = _share_gpus(config) if config.gpus_per_worker else []
        self.workers = max(min(config.workers, len(self._rank_environments) or config.workers), 1)
        forks = config.start_method != "spawn" and sys.platform == "linux"
        self._launcher = Launcher(self.workers, TEMPLATE_ENVIRONMENT, preload=TASK_MODULES if forks else ())
        self._slots = Slots(range(self.workers))

    def warm_up(self) -> None:
        self._launcher.release(self._launcher.acquire())

    def executor(self, assignment: Assignment) -> Executor:
        spec = assignment.spec
        if self._rank_environments:
            # A library may look for devices as it is imported, which must then be in the worker.
            spec = dataclasses.replace(spec, preload=TASK_MODULES, rank_environments=self._rank_environments)
        return LocalExecutor(
            self._launcher, self._slots, spec, assignment.listener, Watchdog(self.workers, spec)
        )

    def close(self) -> None:
        self._launcher.close()


def _share_gpus(config: Config) -> list[dict[str, str]]:
    devices = gpus.visible_devices()
    if not (environments := gpus.environments(devices, config.gpus_per_worker)):
        found = f"only {len(devices)}" if devices else "none"
        raise OptionError(
            f"gpus_per_worker={config.gpus_per_worker:g}, but this process can see {found}. "
            f"Check {gpus.VARIABLE} and `nvidia-smi`, or lower the setting."
        )
    return environments
