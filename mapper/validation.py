"""Shared pieces for checking settings and arguments."""

import numbers
import os
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, GetPydanticSchema, ValidationError

from .errors import OptionError, suggest


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return int(value) if isinstance(value, numbers.Integral) else value


def _as_paths(value: Any) -> Any:
    paths = [value] if isinstance(value, str | os.PathLike) or not isinstance(value, Iterable) else value
    return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]


def calls_and_seconds(rate: Any) -> tuple[float, float]:
    found = re.fullmatch(
        r" *([0-9]{1,12}(?:\.[0-9]{1,12})?) */ *(s|min|h) *", rate if isinstance(rate, str) else ""
    )
    if not found or not float(found[1]):
        raise ValueError('should be a number of calls and a period, as in "100/s", "500/min" or "10000/h"')
    return float(found[1]), {"s": 1.0, "min": 60.0, "h": 3600.0}[found[2]]


NotBool = BeforeValidator(_whole_number)
Count = Annotated[pydantic.NonNegativeInt, NotBool]
PositiveCount = Annotated[pydantic.PositiveInt, NotBool]
BatchSize = Literal["auto"] | PositiveCount
Whole = Annotated[int, NotBool]
Seconds = Annotated[pydantic.PositiveFloat, NotBool]
Rate = Annotated[str, BeforeValidator(lambda rate: calls_and_seconds(rate) and rate)]
Flag = pydantic.StrictBool
Names = Annotated[
    Sequence[str],
    GetPydanticSchema(lambda _, schema_of: schema_of(tuple[str, ...])),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
]
Paths = Annotated[
    str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    GetPydanticSchema(lambda _, schema_of: schema_of(tuple[str, ...])),
    BeforeValidator(_as_paths),
]
NameSet = Annotated[Names, AfterValidator(lambda names: tuple(sorted(set(names))) or None)]


def option_error(error: ValidationError, noun: str, known: Iterable[str]) -> OptionError:
    """One sentence a mistake, in place of pydantic's report."""
    reasons: dict[str, list[str]] = {}
    given: dict[str, Any] = {}
    for problem in error.errors():
        name = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "extra_forbidden":
            return OptionError(f"there is no {noun} {name!r}. {suggest(name, known)}")
        given[name] = problem["input"]
        reasons.setdefault(name, []).append(
            problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        )
    sentences = [
        (f"{name}={given[name]!r} is not valid: it " if name else "") + ", or ".join(texts) + "."
        for name, texts in reasons.items()
    ]
    return OptionError(" ".join(sentences))


def whole_number(name: str, value: Any, lowest: int, highest: float = float("inf")) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not lowest <= int(value) <= highest
    ):
        limit = f"of at least {lowest}" if highest == float("inf") else f"from {lowest} to {highest}"
        raise OptionError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)
