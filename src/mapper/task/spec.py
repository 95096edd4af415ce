"""What the coordinator tells a task, and what the task reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..errors import Failure, SchemaError
from ..store.segments import Part
from ..values.facts import Facts
from ..workers.exceptions import PackedError
from ..workers.protocol import Call


class Payload(NamedTuple):
    """The user's code. Shipped as a plain tuple, so that a stored job names no class of ours."""

    fn: Callable[..., Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class CallSpec:
    """How the function is called, and what becomes of what it returns."""

    batched: bool
    batch_size: int
    format: str
    input_columns: tuple[str, ...] | None
    remove_columns: frozenset[str]
    with_indices: bool
    with_rank: bool
    declared: bytes


@dataclass(frozen=True)
class ErrorPolicy:
    skips: bool = False
    retries: int = 0
    max_skipped: int | None = None
    fatal_calls: dict[Call, Failure] = field(default_factory=dict)
    """Calls that are known to kill a worker. They fail without being made."""


@dataclass(frozen=True)
class Written:
    """Files that a task has written, and that are not yet committed."""

    parts: tuple[Part, ...]
    schemas: tuple[bytes, ...]


@dataclass(frozen=True)
class TaskResult:
    """Rows from the task's start up to `reached` are in `written`, whatever stopped it there."""

    reached: int
    written: Written
    facts: Facts
    seconds: float
    skipped: tuple[Failure, ...] = ()
    failure: Failure | None = None
    cause: PackedError | None = None
    schema_error: SchemaError | None = None
