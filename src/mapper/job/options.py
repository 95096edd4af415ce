"""The arguments of a job, checked once."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    ValidationError,
    model_validator,
)

from ..dataset.formats import TABLE_FORMATS, Format
from ..errors import FunctionError, OptionError
from ..task.spec import CallSpec, Payload
from ..validation import Count, NotBool, PositiveCount, option_error

OnError = Literal["raise", "defer", "skip"]
IfChanged = Literal["error", "restart", "keep"]

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Computation(Options):
    """What is computed: part of the job's identity."""

    batched: StrictBool = False
    batch_size: Literal["auto"] | PositiveCount = "auto"
    format: Format = "python"
    input_columns: Names | None = None
    remove_columns: Names = ()
    with_indices: StrictBool = False
    with_rank: StrictBool = False
    version: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Computation:
        if self.format in TABLE_FORMATS and not self.batched:
            raise ValueError(
                f"the format {self.format!r} gives the function a table, so it needs batched=True"
            )
        return self

    def identity(self) -> dict[str, Any]:
        """Leaves out defaults, so that an option added later changes no stored job's identity."""
        options = self.model_dump(mode="json", exclude_defaults=True)
        if not self.batched:
            options.pop("batch_size", None)
        if self.remove_columns:
            options["remove_columns"] = sorted(set(self.remove_columns))
        return options

    def call_spec(self, grid: int, declared: bytes) -> CallSpec:
        return CallSpec(
            batched=self.batched,
            batch_size=grid,
            format=self.format,
            input_columns=self.input_columns,
            remove_columns=frozenset(self.remove_columns),
            with_indices=self.with_indices,
            with_rank=self.with_rank,
            declared=declared,
        )


class Execution(Options):
    """How it runs: may change between a run and its resume."""

    on_error: OnError = "raise"
    max_errors: Count | None = 1000
    retries: Count = 0
    timeout: Annotated[float, Field(gt=0), NotBool] | None = None
    if_changed: IfChanged = "error"
    cache: StrictBool = True
    desc: str | None = None
    result_format: Format = "python"

    @model_validator(mode="after")
    def _check(self) -> Execution:
        if self.if_changed == "keep" and not self.cache:
            raise ValueError("if_changed='keep' keeps finished rows and cache=False drops them: choose one")
        return self

    def accepts_skipped(self, count: int) -> bool:
        """If not, their shards run again: whatever made so many rows fail may be over."""
        return not count or (
            self.on_error == "skip" and (self.max_errors is None or count <= self.max_errors)
        )


Checked = TypeVar("Checked", bound=Options)


def checked(kind: type[Checked], arguments: Mapping[str, Any]) -> Checked:
    try:
        return kind(**arguments)
    except ValidationError as error:
        raise option_error(error, "argument", kind.model_fields) from None


def output_folder(output: Any) -> Path | None:
    if output is None:
        return None
    name = os.fsdecode(output) if isinstance(output, str | os.PathLike) else ""
    if not name or "://" in name or "\0" in name:
        raise OptionError(f"output={output!r} is not valid: it should be the path of a local folder.")
    return Path(os.path.abspath(os.path.expanduser(name)))


def keyword_arguments(fn_kwargs: Any) -> dict[str, Any]:
    if fn_kwargs is not None and not (
        isinstance(fn_kwargs, Mapping) and all(isinstance(key, str) for key in fn_kwargs)
    ):
        raise OptionError(f"fn_kwargs must be a dict of keyword arguments, not {type(fn_kwargs).__name__}.")
    return dict(fn_kwargs or {})


def check_is_callable(fn: Any) -> None:
    if not callable(fn):
        raise FunctionError(
            f"the function comes first, then the dataset, but the first argument is a {type(fn).__name__}."
        )
    if isinstance(fn, type) or inspect.iscoroutinefunction(fn):
        raise FunctionError(
            "a class or an `async def` cannot be mapped. Give an instance, or a plain function."
        )


def check_signature(payload: Payload, computation: Computation) -> None:
    """Catch here what would otherwise fail on the first row of every worker."""
    fn, kwargs = payload
    first = "the batch" if computation.batched else "the row"
    arguments = [
        *([first] if computation.input_columns is None else map(repr, computation.input_columns)),
        *["its index"] * computation.with_indices,
        *["the rank"] * computation.with_rank,
    ]
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments, **kwargs)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{name}=..." for name in kwargs)])
        raise FunctionError(
            f"{name_of(fn)} cannot be called with ({given}): {error}. "
            "Check input_columns, with_indices, with_rank and fn_kwargs."
        ) from None


def name_of(fn: Callable[..., Any]) -> str:
    inner = getattr(fn, "func", fn)  # A partial has no name of its own.
    name = getattr(inner, "__name__", None)
    return name if isinstance(name, str) else type(inner).__name__
