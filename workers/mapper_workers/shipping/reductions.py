"""How to rebuild objects that pickle would get wrong or refuse. Shared by packing and hashing."""

import functools
import sys
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from .. import stored
from .annotations import FORWARD_REFERENCE
from .capture import ships_by_name

_CACHE_WRAPPER = type(functools.cache(len))
_DISPATCHER_CODE = getattr(functools.singledispatch(len), "__code__")  # noqa: B009
# `from random import random` is a method of one of these. By value, every worker would draw the same.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))


def special_reduction(obj: Any) -> tuple[Any, ...] | None:
    if isinstance(obj, CellType):
        try:
            # Filled after it is made, so that a closure may refer to itself.
            return stored.new_cell, (), (obj.cell_contents,), None, None, stored.fill_cell
        except ValueError:
            return stored.new_cell, ()
    if isinstance(obj, _CACHE_WRAPPER) and not ships_by_name(obj):
        return stored.cached_function, (obj.__wrapped__, obj.cache_parameters())
    if isinstance(obj, FunctionType) and obj.__code__ is _DISPATCHER_CODE and not ships_by_name(obj):
        registry = dict(vars(obj)["registry"])
        return stored.dispatcher, (registry[object],), registry, None, None, stored.fill_dispatcher
    if type(obj) is functools.cached_property:
        return stored.cached_property, (obj.func, obj.attrname)
    if FORWARD_REFERENCE and isinstance(obj, FORWARD_REFERENCE):
        return functools.partial(FORWARD_REFERENCE, module=obj.__forward_module__), (obj.__forward_arg__,)
    for module_name, name in _GLOBAL_GENERATORS:
        if obj is getattr(sys.modules.get(module_name), name, None):
            return stored.module_attribute, (module_name, name)
    match type(obj).__module__, type(obj).__name__:
        case "loguru._logger", "Logger":  # Its sinks stay in the caller, which is sent the records.
            return stored.loguru_logger, (obj._options,)
        case "absl.flags._flagvalues", "FlagValues":
            return SimpleNamespace, (), obj.flag_values_dict()
        case "absl.flags._flagvalues", "FlagHolder":
            return SimpleNamespace, (), {name: getattr(obj, name) for name in ("name", "value", "default")}
    return None
