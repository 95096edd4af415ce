"""What a supervisor, a template and a worker say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .exceptions import PackedError


@dataclass(frozen=True)
class WorkerSpec:
    """What the workers of one job load, and the limits that they run under."""

    start_method: str
    preload: tuple[str, ...]
    preload_once_used: tuple[str, ...] = ()
    """Slow imports that only some jobs need: the template takes them up once a worker has."""
    payload_path: str | None = None
    """Without a payload no code of the user's runs, and a worker serves any number of tasks."""
    prepare: str = ""
    """`module:function`. From a way to load the payload, and `arguments`, it makes what tasks get."""
    arguments: tuple[Any, ...] = ()
    packages: Mapping[str, str] = field(default_factory=dict)
    """A digest for each installed package that the payload uses: a template may hold an older import."""
    module_roots: Mapping[str, str] = field(default_factory=dict)
    """The folders to import some top-level names from, wherever the payload had them."""
    log_levels: Mapping[str, int] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)
    default_environment: Mapping[str, str] = field(default_factory=dict)
    """For variables that the worker's machine does not set."""
    rank_environments: Sequence[dict[str, str]] = ()
    import_path: tuple[str, ...] = ()
    working_folder: str | None = None
    memory_limit_bytes: int | None = None
    timeout_seconds: float | None = None
    min_life_seconds: float = 0.0
    """A worker younger than this takes another task."""


class Launch(NamedTuple):
    """To the template, beside the new worker's file descriptors."""

    preload: tuple[str, ...]
    start_method: str


class Launched(NamedTuple):
    """The template follows this with the exit code, which is negative for a signal."""

    pid: int
    forked: bool


class Setup(NamedTuple):
    spec: WorkerSpec
    rank: int
    memory_share_bytes: int


@dataclass(frozen=True)
class Ready:
    pass


class Note(NamedTuple):
    """To or from the task in hand."""

    content: Any


class Done(NamedTuple):
    result: Any
    warmup_seconds: float
    is_spent: bool
    imported: tuple[str, ...]
    """Those of `WorkerSpec.preload_once_used` that the worker has imported."""


class Broke(NamedTuple):
    error: PackedError
