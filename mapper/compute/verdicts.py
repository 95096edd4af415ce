"""Any truth value serves a predicate. Some cannot be what was meant, since they are true whatever the row."""

import inspect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from mapper_workers.shipping.steps import operations_of

_DENIALS = ("false", "no")


def doubt_about(verdict: Any, is_batched: bool) -> str | None:
    if isinstance(verdict, list | tuple) and verdict and all(map(_is_bool, verdict)):
        advice = "Join them with any() or all()" + ", or pass batched=True if it is written for batches" * (
            not is_batched
        )
        return _kept("several truth values", advice)
    if isinstance(verdict, tuple) and verdict and _is_bool(verdict[0]):
        return _kept("a tuple", "Return only its truth value")
    if inspect.isroutine(verdict):
        return _kept("a function", "Call it")
    if isinstance(verdict, Iterator) or inspect.isawaitable(verdict):
        advice = (
            "Await it in an `async def`"
            if inspect.isawaitable(verdict)
            else "Join its items with any() or all()"
        )
        return _kept(f"a {type(verdict).__name__} object", advice)
    if isinstance(verdict, str) and verdict.strip().lower() in _DENIALS:
        return _kept("the text 'false' or 'no'", "Compare it with what you want")
    if isinstance(verdict, float) and math.isnan(verdict):
        return _kept("NaN", "Compare it, or test it with math.isnan")
    return None


def _is_bool(value: Any) -> bool:
    return type(value).__name__ in ("bool", "bool_")


def _kept(what: str, advice: str) -> str:
    return f"the predicate returned {what} for a row, which counts as true, so the row is kept. {advice}."


def never_answers(predicate: Any) -> bool:
    """Whether its code returns nothing but None."""
    if not inspect.isfunction(predicate) or inspect.isgeneratorfunction(predicate):
        return False
    steps = operations_of(predicate.__code__)
    returns = [
        step.value is None
        if step.name == "RETURN_CONST"
        else before[:2] == ("LOAD_CONST", None) and not step.is_meeting
        for before, step in itertools.pairwise([steps[0], *steps])
        if step.name in ("RETURN_VALUE", "RETURN_CONST")
    ]
    return bool(returns) and all(returns)
