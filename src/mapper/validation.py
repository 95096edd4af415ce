"""Shared pieces for checking settings and arguments with pydantic."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from .errors import OptionError, suggest


def _whole_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return int(value) if isinstance(value, numbers.Integral) else value


NotBool = BeforeValidator(_whole_number)
Count = Annotated[int, Field(ge=0), NotBool]
PositiveCount = Annotated[int, Field(ge=1), NotBool]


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
