"""What can be told of the user's function without calling it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from mapper_workers.shipping.annotations import SIGNATURE_OPTIONS

from ..compute.plan import Plan
from ..errors import FunctionError

_CHECK_OPTIONS = "Check input_columns, with_indices, with_rank and fn_kwargs."


class Payload(NamedTuple):
    """The user's code. Shipped as a plain tuple, so that a stored job names no class of ours."""

    fn: Callable[..., Any]
    kwargs: dict[str, Any]
    setup: Callable[[], object] | None = None

    def unwrapped(self) -> tuple[Any, dict[str, Any]]:
        """The function inside any partials, and all the arguments that are bound to it."""
        fn, arguments = self.fn, self.kwargs
        while isinstance(partial := fn, functools.partial):
            positional = {f"argument {number}": one for number, one in enumerate(partial.args, 1)}
            fn, arguments = partial.func, {**positional, **partial.keywords, **arguments}
        return fn, arguments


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


def check_signature(payload: Payload, plan: Plan) -> None:
    """Catch here what would otherwise fail on the first row of every worker."""
    fn, kwargs, setup = payload
    if setup is not None and (not callable(setup) or is_async(setup)):
        raise FunctionError(f"setup must be a plain function that takes no arguments, not {setup!r:.60}.")
    if setup is not None:
        _check_binds(f"setup={name_of(setup)}", setup, [], {}, "Bind its arguments with functools.partial.")
    first = "the batch" if plan.batched else "the row"
    arguments = [
        *([first] if plan.input_columns is None else map(repr, plan.input_columns)),
        *["its index"] * plan.with_indices,
        *["the rank"] * plan.with_rank,
    ]
    if not isinstance(fn, type):
        _check_binds(name_of(fn), fn, arguments, kwargs)
    elif (call := _called(fn)) is None:
        raise FunctionError(f"the class {fn.__name__} has no __call__ method to give rows to.")
    else:
        _check_binds(fn.__name__, fn, [], kwargs)
        if inspect.isfunction(call):
            _check_binds(f"{fn.__name__}.__call__", call, ["self", *arguments], {})


def _check_binds(
    name: str, fn: Any, arguments: list[str], kwargs: dict[str, Any], advice: str = _CHECK_OPTIONS
) -> None:
    try:
        signature = inspect.signature(fn, follow_wrapped=False, **SIGNATURE_OPTIONS)
    except (TypeError, ValueError):
        return
    try:
        signature.bind(*arguments, **kwargs)
    except TypeError as error:
        given = ", ".join([*arguments, *(f"{key}=..." for key in kwargs)])
        raise FunctionError(f"{name} cannot be called with ({given}): {error}. {advice}") from None


def name_of(fn: Callable[..., Any]) -> str:
    inner = getattr(fn, "func", fn)  # A partial has no name of its own.
    name = getattr(inner, "__name__", None)
    return name if isinstance(name, str) else type(inner).__name__
