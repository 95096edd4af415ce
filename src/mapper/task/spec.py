"""What the coordinator tells a task, and what the task reports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from ..errors import Failure, SchemaError
from ..store.segments import Part
from ..values.facts import Facts
from ..values.kinds import schema_from_bytes
from ..values.tables import SchemaRules
from ..workers.exceptions import PackedError
from ..workers.protocol import Call

Kind = Literal["map", "filter", "flat_map", "reduce"]
PARTIAL_COLUMN = "partial"
MAX_BACKOFF_SECONDS = 15.0


class Payload(NamedTuple):
    """The user's code. Shipped as a plain tuple, so that a stored job names no class of ours."""

    fn: Callable[..., Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class CallSpec:
    """How the function is called, and what becomes of what it returns."""

    kind: Kind
    batched: bool
    batch_size: int
    format: str
    input_columns: tuple[str, ...] | None
    remove_columns: frozenset[str]
    with_indices: bool
    with_rank: bool
    declared: bytes
    seed: int | None
    uses_torch: bool

    @property
    def needs_indices(self) -> bool:
        return self.with_indices or self.seed is not None

    def rules(self, source: pa.Schema) -> SchemaRules:
        removed = frozenset(source.names) if self.kind in ("flat_map", "reduce") else self.remove_columns
        return SchemaRules(source, schema_from_bytes(self.declared), removed)


@dataclass(frozen=True)
class AsyncPolicy:
    concurrency: int
    """In one worker."""
    timeout: float | None
    retries: int

    @property
    def patience_seconds(self) -> float | None:
        """After this a row's worker is killed: a call that blocks the event loop cannot be cancelled."""
        return self.timeout and (self.timeout + MAX_BACKOFF_SECONDS) * (self.retries + 1)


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
