"""Find the attributes of modules that the user's code sets, as in `ImageFile.LOAD_TRUNCATED_IMAGES = True`.

The source is searched for their names, and their values are taken from memory. A line that never ran, or that
only looks like an assignment, therefore finds the value that a worker would have anyway.
"""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .origins import is_users_function, is_users_module

_EQUALS = r" *[-+*/|]?=(?!=)"
_IN_PLACE = rf"(?:\[[^]\n]*\])+{_EQUALS}|\.(?:append|extend|insert|add|update)\("
_ASSIGNMENT = re.compile(
    rf"(?<![\w.])(?!self\.)([^\W\d]\w*(?:\.\w+)+?)(?:{_EQUALS}|({_IN_PLACE}))|setattr\(\s*([\w.]+),\s*['\"](\w+)['\"]"
)
_IMPORT = re.compile(r"^[ \t]+(?:from +([\w.]+) +)?import +([\w., ]+)", re.MULTILINE)


class Assigned(NamedTuple):
    module: str
    attributes: tuple[str, ...]
    """From the module to the value. All but the last are classes or other objects."""
    value: Any


def assigned_on_modules() -> list[Assigned]:
    found = {}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType) and _may_be_users(module) and is_users_module(module):
            for targets, local_names in _scans_of(module):
                for (root, *attributes), is_in_place in targets:
                    start = vars(module).get(root, sys.modules.get(local_names.get(root, "")))
                    one = _follow(start, attributes, local_names.get(root, ""))
                    if one and (
                        type(one.value) in (list, dict, set) if is_in_place else not _is_original(one)
                    ):
                        found[one.module, one.attributes] = one
    return [found[key] for key in sorted(found)]


def _is_original(assigned: Assigned) -> bool:
    """A library's function or class under its own name."""
    value = assigned.value
    if not (inspect.isroutine(value) or isinstance(value, type | ModuleType)):
        return False
    is_users = isinstance(value, FunctionType) and is_users_function(value)
    return not is_users and value.__name__.rpartition(".")[2] == assigned.attributes[-1]


def _may_be_users(module: ModuleType) -> bool:
    """A first sieve, since there are thousands of modules. It must not wake one that loads lazily."""
    attributes = object.__getattribute__(module, "__dict__")
    file = attributes.get("__file__")
    return attributes.get("__name__") == "__main__" or (isinstance(file, str) and "-packages/" not in file)


_Scan = tuple[set[tuple[tuple[str, ...], bool]], dict[str, str]]
"""The dotted names that are assigned to, or changed in place; and the full names of local imports."""


def _scans_of(module: ModuleType) -> Iterator[_Scan]:
    attributes = vars(module)
    with contextlib.suppress(OSError, KeyError, TypeError):
        yield _scan_file(path := attributes["__file__"], os.stat(path).st_mtime_ns)
    if module.__name__ == "__main__":
        cells = attributes.get("_ih") or sys.orig_argv  # A notebook's history, or the code after `-c`.
        yield from map(_scan, cells)


@functools.lru_cache(maxsize=4096)
def _scan_file(path: str, _changed_ns: int) -> _Scan:
    return _scan(Path(path).read_text("utf-8", "replace"))


def _scan(source: str) -> _Scan:
    targets = {
        (tuple((dotted or f"{owner}.{name}").split(".")), bool(in_place))
        for dotted, in_place, owner, name in _ASSIGNMENT.findall(source)
    }
    local_names = {}
    for package, names in _IMPORT.findall(source):
        for words in filter(None, map(str.split, names.split(","))):
            local_names[words[-1]] = f"{package}.{words[0]}".lstrip(".")
    return targets, local_names


def _follow(owner: Any, attributes: list[str], imported_as: str) -> Assigned | None:
    if owner is None and imported_as:
        package, _, name = imported_as.rpartition(".")
        owner, attributes = sys.modules.get(package), [name, *attributes]
    if issubclass(type(owner), type) and "<" not in owner.__qualname__:
        owner, attributes = sys.modules.get(owner.__module__), [*owner.__qualname__.split("."), *attributes]
    if not issubclass(type(owner), ModuleType):
        return None
    module = owner.__name__
    path: list[str] = []
    for name in attributes:
        if isinstance(owner, ModuleType):
            module, path = owner.__name__, []
        path.append(name)
        try:
            owner = getattr(owner, name)
        except Exception:
            return None
    return Assigned(module, tuple(path), owner) if module in sys.modules else None
