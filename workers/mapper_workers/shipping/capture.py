"""Work out what a function depends on: the values it reads, and no more of a module than it uses."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .origins import is_users_module
from .references import Chain, Import, references_in

_MODULE_MACHINERY = {
    *("__builtins__", "__cached__", "__file__", "__loader__", "__name__", "__package__", "__path__"),
    *("__spec__", "__warningregistry__", "__annotations__"),
}


@dataclass(frozen=True)
class ModulePart:
    """Some attributes of one of the user's modules."""

    module: ModuleType
    attributes: dict[str, Any]


@dataclass(frozen=True)
class InstalledModule:
    """An installed module, with the submodules that are reached through it and need their own import."""

    name: str
    submodules: tuple[str, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    """State of the module that a new process would not have."""


class Captured(NamedTuple):
    home: ModuleType | None
    """The module whose namespace is the function's globals, if any is."""
    globals: dict[str, Any]
    cells: dict[str, CellType]
    imported_names: tuple[str, ...]
    """Modules that the body imports when it runs."""
    imported_parts: tuple[ModulePart, ...]
    """What it may use of those among them that are the user's and are already in memory."""


def ships_by_name(obj: Any) -> bool:
    """Whether a worker gets this very function or class by importing an installed module."""
    module = sys.modules.get(getattr(obj, "__module__", None) or "")
    if module is None or is_users_module(module):
        return False
    found: Any = module
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found is obj


def capture(function: FunctionType, *, follows_literals: bool = True) -> Captured:
    """With `follows_literals`, `import_module("name")` counts as an import."""
    references = references_in(function.__code__)
    namespace = function.__globals__
    home = sys.modules.get(namespace.get("__name__", ""))
    if getattr(home, "__dict__", None) is not namespace:
        home = None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # The cell is empty.
            if isinstance(cell.cell_contents, ModuleType):
                cells[name] = CellType(_narrow(cell.cell_contents, references.cells.get(name, ())))
    if home is not None and not is_users_module(home):
        return Captured(home, {}, cells, (), ())

    used = {
        name: _narrow(namespace[name], chains)
        for name, chains in sorted(references.globals.items())
        if name in namespace and name != "__builtins__"
    }
    imports = list(references.imports)
    if follows_literals and not references.names.isdisjoint(("import_module", "__import__")):
        imports += (Import(text, 0, ()) for text in references.texts if text.replace(".", "_").isidentifier())
    imported = sorted({*modules_named_by(imports, namespace.get("__package__"))})
    loaded = [module for name in imported if (module := sys.modules.get(name)) and is_users_module(module)]
    parts = tuple(_named_part(module, references.names, ()) for module in loaded)
    return Captured(home, used, cells, tuple(imported), parts)


def modules_named_by(imports: Iterable[Import], package: str | None) -> Iterator[str]:
    """Every module that these statements may import. Some names will be attributes instead."""
    for statement in imports:
        try:
            name = importlib.util.resolve_name("." * statement.level + statement.name, package)
        except ImportError:
            continue
        parts = name.split(".")
        yield from (".".join(parts[: count + 1]) for count in range(len(parts)))
        yield from (f"{name}.{member}" for member in statement.members if member != "*")


def whole_module(module: ModuleType) -> ModulePart:
    names = sorted(name for name in vars(module) if name not in _MODULE_MACHINERY)
    return ModulePart(module, {name: vars(module)[name] for name in names})


def _narrow(value: Any, chains: Iterable[Chain]) -> Any:
    if not isinstance(value, ModuleType):
        return value
    if not is_users_module(value):
        reads_arguments = value is sys and any(chain[:1] == ("argv",) for chain in chains)
        submodules = tuple(sorted({*_submodules(value, chains)}))
        return InstalledModule(value.__name__, submodules, {"argv": sys.argv} if reads_arguments else {})
    tails: dict[str, list[Chain]] = {}
    for chain in sorted(chains):
        if not chain or chain[0] == "__dict__":
            return value  # Passed on as a value, to `getattr` perhaps: any attribute may be read.
        tails.setdefault(chain[0], []).append(chain[1:])
    present = (name for name in tails if hasattr(value, name))
    return ModulePart(value, {name: _narrow(getattr(value, name), tails[name]) for name in present})


def _submodules(module: ModuleType, chains: Iterable[Chain]) -> Iterator[str]:
    for chain in chains:
        current: Any = module
        for name in chain:
            current = vars(current).get(name)
            if not isinstance(current, ModuleType) or current.__name__ not in sys.modules:
                break
            yield current.__name__


def _named_part(module: ModuleType, names: set[str], parents: tuple[ModuleType, ...]) -> ModulePart:
    attributes = {}
    for name in sorted(names & vars(module).keys()):
        value = vars(module)[name]
        if not (isinstance(value, ModuleType) and is_users_module(value)):
            attributes[name] = value
        elif value not in parents:
            attributes[name] = _named_part(value, names, (*parents, module))
    return ModulePart(module, attributes)
