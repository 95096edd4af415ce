"""The options of a job, and the frozen plan that carries them from the call to the worker.

An option is one declaration here. Its check, its line in `Pool.map`, its part in the job's identity and
its way to a resume all follow from that. `plan.options` does the checking, since workers should not pay for
importing pydantic.
"""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

import pyarrow as pa

from ..values.formats import LIBRARY_FORMATS, Format, FormatOptions
from ..values.kinds import has_media, schema_from_bytes, schema_to_bytes
from ..values.tables import SchemaRules
from ..values.their_rules import TheirRules
from .manner import manner_from

if TYPE_CHECKING:
    from ..validation import (
        BatchSize,
        Count,
        Flag,
        Names,
        NameSet,
        Paths,
        PositiveCount,
        Rate,
        Seconds,
        Whole,
    )

Kind = Literal["map", "filter", "flat_map", "reduce"]
Feed = Literal["batches", "any_rows", "windows"]
PARTIAL_COLUMN = "partial"
SAVE_VERSION = "save"
"""That of the job behind `Dataset.save`."""


class Role(enum.Enum):
    VALUES = enum.auto()
    """Decides what is computed, so it is part of the job's identity."""
    POSITION = enum.auto()
    """So does this, and it makes a row's result depend on where in the input the row stands."""
    RUN = enum.auto()
    """May change between a run and its resume, which uses the last one given."""
    CALL = enum.auto()
    """Holds for one call, and is not stored."""
    PARSED = enum.auto()
    """Becomes the function's payload, `Plan.declared` or the job's folder. In a plan it is None."""


def _option(default: Any, role: Role, meaning: str = "", only: tuple[Kind, ...] = get_args(Kind)) -> Any:
    return dataclasses.field(default=default, metadata={"role": role, "meaning": meaning, "kinds": only})


@dataclass(frozen=True, kw_only=True)
class Options:
    batched: Flag = _option(False, Role.POSITION, "Give `fn` a mapping of columns.", ("map", "filter"))
    batch_size: BatchSize = _option("auto", Role.VALUES, "Rows a batch.", ("map", "filter", "reduce"))
    format: Format | None = _option(None, Role.VALUES, "What `fn` gets, if not the dataset's format.")
    input_columns: Names | None = _option(None, Role.VALUES, "Pass these as arguments instead of the row.")
    remove_columns: NameSet | None = _option(None, Role.VALUES, "Drop these after `fn` has run.", ("map",))
    with_indices: Flag = _option(False, Role.POSITION, "Also pass the row's index, or the batch's indices.")
    with_rank: Flag = _option(False, Role.VALUES, "Also pass the worker's slot, from 0 to `workers - 1`.")
    fn_kwargs: Mapping[str, Any] | None = _option(None, Role.PARSED, "Keywords of `fn` or its constructor.")
    setup: Callable[[], object] | None = _option(
        None, Role.PARSED, "Each worker calls this once, before `fn`."
    )
    depends_on: Paths | None = _option(None, Role.RUN, "Paths or globs that count as read by `fn`.")
    schema: pa.Schema | Mapping[str, Any] | None = _option(
        None, Role.PARSED, "Arrow types or features for some or all output columns.", ("map", "flat_map")
    )
    seed: Whole | None = _option(None, Role.POSITION, "Seeds `random`, NumPy and torch for each call.")
    version: str | None = _option(
        None, Role.VALUES, "Stands in for `fn`, and all that it captures and reads."
    )
    output: str | os.PathLike[str] | None = _option(None, Role.PARSED, "The result's folder or address.")
    on_error: Literal["raise", "defer", "skip"] = _option(
        "raise", Role.RUN, 'On a failed row: "raise", "defer" that until the rest is done, or "skip" the row.'
    )
    max_errors: Count | None = _option(1000, Role.RUN, 'With "defer" or "skip", raise beyond this many.')
    retries: Count = _option(0, Role.RUN, "Further tries after `fn` raises or times out.")
    retry_failed: Flag = _option(False, Role.CALL, 'With "skip", run the rows that an earlier call skipped.')
    timeout: Seconds | None = _option(None, Role.RUN, "Seconds for one call of `fn`.")
    concurrency: PositiveCount = _option(64, Role.RUN, "Calls in flight across the job, for an `async def`.")
    threads: PositiveCount | None = _option(None, Role.RUN, "The same for a plain `def`, on threads.")
    rate_limit: Rate | None = _option(
        None, Role.RUN, 'Calls across the job: "100/s", "500/min" or "10000/h".'
    )
    if_changed: Literal["error", "restart", "keep"] = _option(
        "error", Role.CALL, 'Where `output` holds another job: "error", "restart", or "keep" its rows.'
    )
    cache: Flag = _option(True, Role.CALL, "False computes everything again.")
    reuse: Literal["auto", "rows", False] = _option(
        "auto", Role.RUN, 'What earlier jobs may answer: "auto", "rows" of a batched job too, or False.'
    )
    desc: str | None = _option(None, Role.RUN, "The progress bar's label.")


@dataclass(frozen=True, kw_only=True)
class Plan(Options):
    """The checked options, and what follows from the method, the function and the input."""

    kind: Kind = _option("map", Role.VALUES)
    is_async: bool = _option(False, Role.VALUES)
    format: Format = _option("python", Role.VALUES)
    result_format: Format = _option("python", Role.RUN)
    format_dtype: str | None = _option(None, Role.VALUES)
    hidden_columns: tuple[str, ...] = _option((), Role.VALUES)
    plain_columns: tuple[str, ...] = _option((), Role.VALUES)
    as_datasets: str = _option("", Role.VALUES)
    """A `Manner`, as JSON, if the calls are to be made as that library makes them."""
    feed: Feed = _option("batches", Role.RUN)
    """How a batched function of our own is called, if not as a user's is.

    "any_rows": it answers each row on its own, so batches lie on no grid, and rows may move.
    "windows": it gets each batch unread, as a source with its first row's number, and yields record batches.
    """
    own_version: str = _option("", Role.VALUES)
    """Of such a function, whose code is not hashed."""
    stands_for_caller: bool = _option(False, Role.RUN)
    """Whether `datasets` would make the calls in the caller itself, and not in forks of it."""
    stands_alone: bool = _option(False, Role.RUN)
    """Whether the result must hold the bytes of media that its input has as paths or references."""
    is_layered: bool = _option(False, Role.RUN)
    """Whether it stores only what it makes, as in the cache."""
    holds_generator: bool = _option(False, Role.RUN)
    """Whether the function captured a random generator."""
    # These are stored under keys of their own, or follow from what is.
    declared: bytes = _option(schema_to_bytes(pa.schema([])), Role.CALL)
    grid: int = _option(1, Role.CALL)
    """The rows of one call. Calls, and so segments, start at multiples of this."""
    uses_torch: bool = _option(False, Role.CALL)
    makes_ids: bool = _option(False, Role.CALL)
    """Whether the function uses `uuid` or `secrets`."""
    is_trial: bool = _option(False, Role.CALL)
    """Whether only a sample of the rows is to run, each call into a segment of its own."""

    def chosen(self, *roles: Role) -> dict[str, Any]:
        """As JSON has them. Defaults are left out, so that a new option changes no stored job's identity."""
        return {
            one.name: list(value) if isinstance(value, tuple) else value
            for one in dataclasses.fields(self)
            if one.metadata["role"] in roles and (value := getattr(self, one.name)) != one.default
        }

    @cached_property
    def removed(self) -> frozenset[str]:
        return frozenset(self.remove_columns or ())

    @property
    def format_options(self) -> FormatOptions:
        return FormatOptions(self.format_dtype, self.hidden_columns, self.plain_columns)

    @property
    def libraries(self) -> tuple[str, ...]:
        """Those that make what the function is given."""
        format = manner_from(self.as_datasets).format if self.as_datasets else self.format
        return (*["datasets"] * bool(self.as_datasets), *[str(format)] * (format in LIBRARY_FORMATS))

    @property
    def is_positional(self) -> bool:
        """Whether a row's result may depend on where it stands."""
        return bool(self.chosen(Role.POSITION)) and self.feed != "any_rows"

    @property
    def needs_indices(self) -> bool:
        return self.with_indices or self.seed is not None

    @property
    def overlaps(self) -> bool:
        """Whether a worker has several calls in flight."""
        return self.is_async or self.threads is not None

    @property
    def lanes(self) -> int:
        """How many the job then has."""
        return self.threads or self.concurrency

    @property
    def is_paid(self) -> bool:
        """Whether the options show that calls go to a service."""
        return self.overlaps or self.rate_limit is not None

    @property
    def can_split_batches(self) -> bool:
        """Whether a batch may have an answer for each of its rows. A seed goes by the batch's first."""
        return self.kind != "reduce" and not (self.batched and self.seed is not None)

    @property
    def is_watched(self) -> bool:
        """Whether what is read while the function runs counts."""
        return self.version in (None, SAVE_VERSION)

    @property
    def dependencies(self) -> tuple[str, ...]:
        return cast(tuple[str, ...], self.depends_on or ())

    @property
    def error_limit(self) -> int | None:
        return None if self.on_error == "raise" else self.max_errors

    def accepts_skipped(self, count: int) -> bool:
        """If not, those rows run again: whatever made so many fail may be over."""
        is_within_limit = self.max_errors is None or count <= self.max_errors
        return not count or (self.on_error == "skip" and is_within_limit and not self.retry_failed)

    def embeds(self, rules: SchemaRules) -> bool:
        """Whether there may be files whose bytes the result must hold."""
        fields = (*rules.source_fields.values(), *rules.declared_fields.values())
        return self.stands_alone and any(has_media(field.type) for field in fields)

    def rules(self, source: pa.Schema) -> SchemaRules:
        removed = frozenset(source.names) if self.kind in ("flat_map", "reduce") else self.removed
        if self.as_datasets:
            return TheirRules(source, removed=removed, features=manner_from(self.as_datasets).features)
        return SchemaRules(source, schema_from_bytes(self.declared), removed)
