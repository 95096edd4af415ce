"""Of an object that holds a script's settings, the attributes that a function reads. Only those are hashed."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

from .capture import ModulePart
from .flows import ASSIGNED, OPERATED, RETURNED, uses_of_argument, uses_of_self
from .origins import is_users_function
from .references import Chain

_SETTINGS_CLASSES = (("argparse", "Namespace"), ("absl.flags", "FlagValues"), ("pydantic", "BaseModel"))
_WHOLE = ((), (OPERATED,), (RETURNED,), ("__dict__",))


@dataclasses.dataclass(frozen=True)
class Excerpt:
    attributes: dict[str, Any]


def _is_instance(value: Any, module_name: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module_name), name, ()))


def is_settings(value: Any) -> bool:
    return (
        isinstance(value, SimpleNamespace)
        or dataclasses.is_dataclass(type(value))
        or any(_is_instance(value, *names) for names in _SETTINGS_CLASSES)
    )


def excerpt(value: Any, uses: Iterable[Chain]) -> Any:
    """`value` itself, unless these uses are known to read only a part of it."""
    uses = set(uses)
    if any(use[:1] in _WHOLE for use in uses):
        return value
    if isinstance(value, ModulePart):
        parts = {name: excerpt(one, _tails(uses, name)) for name, one in value.attributes.items()}
        return ModulePart(value.module, parts)
    if not is_settings(value) or _intercepts(type(value)):
        return value
    fields = _fields_of(value)
    methods: dict[str, Any] = {}
    while new := {use[0] for use in uses} - fields.keys() - methods.keys():
        for name in new:
            member = methods[name] = inspect.getattr_static(type(value), name, None)
            method = getattr(member, "fget", member)
            if not (isinstance(method, FunctionType) and is_users_function(method)):
                return value
            uses |= uses_of_argument(method, 0)
        if any(use[:1] in _WHOLE for use in uses):
            return value
    read = {use[0] for use in uses} & fields.keys()
    return Excerpt({**methods, **{name: excerpt(fields[name], _tails(uses, name)) for name in read}})


def excerpt_of_callable(fn: Any) -> Any:
    """A callable that holds settings: a partial, or an instance that nothing but its own methods reaches."""
    if type(fn) is functools.partial:
        keywords = {name: excerpt_of_argument(one, fn.func, name) for name, one in fn.keywords.items()}
        arguments = (excerpt_of_argument(one, fn.func, index) for index, one in enumerate(fn.args))
        return functools.partial(fn.func, *arguments, **keywords)
    if inspect.isroutine(fn) or isinstance(fn, type) or hasattr(type(fn), "__slots__"):
        return fn
    state = getattr(fn, "__dict__", {})
    if not any(map(is_settings, state.values())):
        return fn
    uses = {use for use in uses_of_self(type(fn)) if use[1:] != (ASSIGNED,)}
    if any(use[:1] in _WHOLE for use in uses):
        return fn
    return Excerpt(
        {"__class__": type(fn), **{name: excerpt(one, _tails(uses, name)) for name, one in state.items()}}
    )


def excerpt_of_argument(value: Any, callee: Any, argument: int | str) -> Any:
    return excerpt(value, uses_of_argument(callee, argument)) if is_settings(value) else value


def _tails(uses: set[Chain], name: str) -> list[Chain]:
    return [use[1:] for use in uses if use[0] == name and use[1:] != (ASSIGNED,)]


def _intercepts(cls: type) -> bool:
    hooks = (inspect.getattr_static(cls, name, None) for name in ("__getattr__", "__getattribute__"))
    return any(isinstance(hook, FunctionType) and is_users_function(hook) for hook in hooks)


def _fields_of(settings: Any) -> dict[str, Any]:
    if _is_instance(settings, "absl.flags", "FlagValues"):
        return dict(settings.flag_values_dict())
    if hasattr(settings, "__dict__"):
        return dict(vars(settings))
    return {one.name: getattr(settings, one.name, None) for one in dataclasses.fields(settings)}
