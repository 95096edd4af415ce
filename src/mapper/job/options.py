"""The arguments of a job, checked once."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping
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
from ..storage.paths import AnyPath, absolute, parse_path
from ..task.spec import CallSpec, Kind, Payload
from ..validation import Count, NotBool, PositiveCount, option_error

OnError = Literal["raise", "defer", "skip"]
IfChanged = Literal["error", "restart", "keep"]

Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)
]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class Computation(Options):
    """What is computed: part of the job's identity."""

    kind: Kind = "map"
    is_async: bool = False
    batched: StrictBool = False
    batch_size: Literal["auto"] | PositiveCount = "auto"
    format: Format = "python"
    input_columns: Names | None = None
    remove_columns: Names = ()
    with_indices: StrictBool = False
    with_rank: StrictBool = False
    seed: Annotated[int, NotBool] | None = None
    version: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Computation:
        if self.format in TABLE_FORMATS and not self.batched:
            raise ValueError(
                f"the format {self.format!r} gives the function a table, so it needs batched=True"
            )
        if self.is_async and self.seed is not None:
            raise ValueError(
                "seed cannot be used with an `async def`, whose calls draw from one stream in any order"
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

    def call_spec(self, grid: int, declared: bytes, uses_torch: bool) -> CallSpec:
        return CallSpec(
            kind=self.kind,
            seed=self.seed,
            uses_torch=uses_torch,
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
    concurrency: PositiveCount = 64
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


def output_folder(output: Any) -> AnyPath | None:
    if output is None:
        return None
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"output={output!r} is not valid: it should be a folder's path, or an s3:// URI.")
    try:
        return absolute(parse_path(output))
    except OptionError as error:
        raise OptionError(f"output is not valid: {error}") from None


def keyword_arguments(fn_kwargs: Any) -> dict[str, Any]:
    if fn_kwargs is not None and not (
        isinstance(fn_kwargs, Mapping) and all(isinstance(key, str) for key in fn_kwargs)
    ):
        raise OptionError(f"fn_kwargs must be a dict of keyword arguments, not {type(fn_kwargs).__name__}.")
    return dict(fn_kwargs or {})


def _called(fn: Any) -> Any:
    """What runs when `fn`, or an instance of it, is called."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    if isinstance(fn, type):
        return next((vars(base)["__call__"] for base in fn.__mro__ if "__call__" in vars(base)), None)
    return fn if inspect.isroutine(fn) else type(fn).__call__


def is_async(fn: Any) -> bool:
    called = _called(fn)
    # A plain decorator around an `async def` still returns its coroutine.
    candidates = (called, inspect.unwrap(called)) if called else ()
    return any(inspect.iscoroutinefunction(one) or inspect.isasyncgenfunction(one) for one in candidates)


def check_signature(payload: Payload, computation: Computation) -> None:
    """Catch here what would otherwise fail on the first row of every worker."""
    fn, kwargs = payload
    first = "the batch" if computation.batched else "the row"
    arguments = [
        *([first] if computation.input_columns is None else map(repr, computation.input_columns)),
        *["its index"] * computation.with_indices,
        *["the rank"] * computation.with_rank,
    ]
    if not isinstance(fn, type):
        _check_binds(name_of(fn), fn, arguments, kwargs)
    elif (call := _called(fn)) is None:
        raise FunctionError(f"the class {fn.__name__} has no __call__ method to give rows to.")
    else:
        _check_binds(fn.__name__, fn, [], kwargs)
        if inspect.isfunction(call):
            _check_binds(f"{fn.__name__}.__call__", call, ["self", *arguments], {})


def _check_binds(name: str, fn: Any, arguments: list[str], kwargs: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments, **kwargs)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{key}=..." for key in kwargs)])
        raise FunctionError(
            f"{name} cannot be called with ({given}): {error}. "
            "Check input_columns, with_indices, with_rank and fn_kwargs."
        ) from None


def name_of(fn: Callable[..., Any]) -> str:
    inner = getattr(fn, "func", fn)  # A partial has no name of its own.
    name = getattr(inner, "__name__", None)
    return name if isinstance(name, str) else type(inner).__name__
