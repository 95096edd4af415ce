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
from collections.abc import Container, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .origins import is_surely_installed, is_users_function, is_users_module

_EQUALS = r" *[-+*/|]?=(?!=)"
_IN_PLACE = rf"(?:\[[^]\n]*\])+{_EQUALS}|\.(?:append|extend|insert|add|update)\("
_ASSIGNMENT = re.compile(
    rf"(?<![\w.])(?!self\.)([^\W\d]\w*(?:\.\w+)+?)(?:{_EQUALS}|({_IN_PLACE}))|setattr\(\s*([\w.]+),\s*['\"](\w+)['\"]"
)
_SETUP_CALL = re.compile(
    r"^([ \t]*)((?:\w+\.)*(?:register|set_|add_|enable_|disable_|use_|load_userdict)\w*)\(", re.MULTILINE
)
_IMPORT = re.compile(r"^[ \t]+(?:from +([\w.]+) +)?import +([\w., ]+)", re.MULTILINE)

_installed: dict[str, ModuleType] = {}


class Assigned(NamedTuple):
    module: str
    attributes: tuple[str, ...]
    """From the module to the value. All but the last are classes or other objects."""
    value: Any


class Script:
    """The user's code that is loaded. A job keeps one, so that it goes through `sys.modules` only once."""

    @functools.cached_property
    def _scans(self) -> list[tuple[ModuleType, "_Scan"]]:
        return [(module, scan) for module in _users_modules() for scan in _scans_of(module)]

    def assignments(self) -> list[Assigned]:
        found = {}
        for module, scan in self._scans:
            for (root, *attributes), is_in_place in scan.targets:
                imported_as = scan.local_names.get(root, "")
                one = _follow(vars(module).get(root, sys.modules.get(imported_as)), attributes, imported_as)
                if one and (type(one.value) in (list, dict, set) if is_in_place else not _is_original(one)):
                    found[one.module, one.attributes] = one
        return [found[key] for key in sorted(found)]

    def setup_calls(self, but_in: Container[str]) -> list[str]:
        """The full names of libraries' functions that are called like `nltk.set_proxy(...)`, as a statement.

        Outside the main script, only a statement at the top level is likely to have run.
        """
        found = set()
        for module, scan in self._scans:
            is_main = module.__name__ == "__main__"
            for (root, *attributes), is_nested in scan.calls if module.__name__ not in but_in else ():
                start = vars(module).get(root)
                if inspect.isroutine(start) and not attributes:
                    attributes, start = [start.__name__], sys.modules.get(start.__module__)
                one = _follow(start, attributes, "") if is_main or not is_nested else None
                if one and len(one.attributes) == 1 and not is_users_module(sys.modules[one.module]):
                    found.add(f"{one.module}.{one.attributes[0]}")
        return sorted(found)


def _is_original(assigned: Assigned) -> bool:
    """A library's function or class under its own name."""
    value = assigned.value
    if not (inspect.isroutine(value) or isinstance(value, type | ModuleType)):
        return False
    is_users = isinstance(value, FunctionType) and is_users_function(value)
    return not is_users and value.__name__.rpartition(".")[2] == assigned.attributes[-1]


def _users_modules() -> Iterator[ModuleType]:
    """Every job asks, of thousands of modules. One that loads lazily must not be woken."""
    for name, module in sys.modules.copy().items():
        if _installed.get(name) is module or not issubclass(type(module), ModuleType):
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")
        if name == "__main__":
            yield module
        elif isinstance(file, str):
            if is_surely_installed(name, file):
                _installed[name] = module
            elif is_users_module(module):
                yield module


class _Scan(NamedTuple):
    targets: set[tuple[tuple[str, ...], bool]]
    """Dotted names, each with whether it is changed in place and not assigned to."""
    calls: set[tuple[tuple[str, ...], bool]]
    """Likewise, with whether the call is indented."""
    local_names: dict[str, str]
    """The full names of local imports."""


def _scans_of(module: ModuleType) -> Iterator[_Scan]:
    attributes = vars(module)
    with contextlib.suppress(OSError, KeyError, TypeError):
        yield _scan_file(path := attributes["__file__"], os.stat(path).st_mtime_ns)
    if module.__name__ == "__main__":
        cells = attributes.get("_ih") or sys.orig_argv  # A notebook's history, or the code after `-c`.
        yield from map(_scan_cell, cells)


@functools.lru_cache(maxsize=4096)
def _scan_file(path: str, _changed_ns: int) -> _Scan:
    return _scan(Path(path).read_text("utf-8", "replace"))


@functools.lru_cache(maxsize=4096)
def _scan_cell(source: str) -> _Scan:
    return _scan(source)


def _scan(source: str) -> _Scan:
    targets = {
        (tuple((dotted or f"{owner}.{name}").split(".")), bool(in_place))
        for dotted, in_place, owner, name in _ASSIGNMENT.findall(source)
    }
    local_names = {}
    for package, names in _IMPORT.findall(source):
        for words in filter(None, map(str.split, names.split(","))):
            local_names[words[-1]] = f"{package}.{words[0]}".lstrip(".")
    calls = {(tuple(dotted.split(".")), bool(indent)) for indent, dotted in _SETUP_CALL.findall(source)}
    return _Scan(targets, calls, local_names)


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
