"""Pickle a payload with the user's own code by value, so that no edit on disk can change what runs."""

import contextlib
import linecache
import marshal
import os
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from .. import stored
from .annotations import annotations_of, with_plain_annotations
from .assignments import Script
from .capture import InstalledModule, ModulePart, capture, ships_by_name, whole_module
from .disk import follow_imports
from .origins import OWN_PACKAGES, is_users_function, is_users_module
from .parcel import Parcel
from .reductions import special_reduction
from .references import references_in
from .shared_state import CONTAINERS, MAX_WATCHED, NUMBERS, Watched
from .switches import Switch, calls_left_behind, script_state

_FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__dict__"),
)
_PICKLING_HOOKS = {"__getstate__", "__reduce__", "__reduce_ex__"}
_GENERATORS = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState"), ("torch", "Generator")}

# cloudpickle keeps its list of modules to send by value in a global.
_registry_lock = threading.RLock()


class Shipment(NamedTuple):
    chunks: Parcel
    """The contents of the file that `unpack` reads."""
    installed_modules: tuple[str, ...]
    users_packages: tuple[str, ...]
    """The top-level names of the user's modules that a worker may need from disk."""
    classes: tuple[type, ...]
    """Those sent by value, in the order that the worker has them."""
    copies_generator: bool
    variables: tuple[str, ...]
    """Those of the environment whose names the user's code spells out."""
    left_behind: tuple[str, ...]
    """The names of settings that the script has made, and that cannot be pickled or found."""


def pack(
    payload: object, script: Script, holders: Iterable[tuple[str, Any]], also_uses: Sequence[str]
) -> Shipment:
    """`holders` names values in the payload, for a warning if they change. `also_uses` names packages."""
    called_at_ns = time.time_ns()
    parcel = Parcel()
    pickler = _Pickler(parcel)
    with _registry_lock:
        pickler.dump(payload)
        pickler.watch(holders)
        on_disk = follow_imports(pickler.imported_names)
        state = script_state(script, [*pickler.installed, *also_uses], on_disk)
        calls = calls_left_behind(script, pickler.installed, pickler.names, on_disk)
        carried = {name: one for name, one in state.items() if _can_be_pickled(one)}
        pickler.dump(classes := tuple(pickler.classes))
        pickler.dump((list(pickler.watched.values())[:MAX_WATCHED], list(carried.values())))
    # Pillow's settings go with every function, so they do not show that a node needs it.
    switched = (one.module for one in carried.values() if isinstance(one, Switch))
    pickler.installed.update(name for name in switched if not name.startswith("PIL."))
    notes = {"digests": on_disk.digests, "called_at_ns": called_at_ns, "sources": pickler.sources}
    notes["has_state"] = True
    # Of what the user's files import, only what the caller has loaded: the rest may never be needed.
    installed = pickler.installed | {
        name for name in on_disk.installed if name in pickler.imported_names or name in sys.modules
    }
    users = {name.partition(".")[0] for name in (*pickler.users_modules, *on_disk.digests)} - {"__main__"}
    parcel.seal(notes)
    variables = tuple(name for name in os.environ if name in pickler.texts)
    left_behind = (*sorted(state.keys() - carried.keys()), *calls)
    names = tuple(sorted(installed)), tuple(sorted(users))
    return Shipment(parcel, *names, classes, pickler.copies_generator, variables, left_behind)


def _can_be_pickled(value: object) -> bool:
    try:
        _Pickler(Parcel()).dump(value)
    except Exception:
        return False
    return True


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, parcel: Parcel) -> None:
        super().__init__(parcel, protocol=5, buffer_callback=parcel.stays_in_pickle)
        self._parcel = parcel
        self.installed: set[str] = set()
        self.users_modules: set[str] = set()
        self.imported_names: set[str] = set()
        self.classes: list[type] = []
        self.sources: dict[str, list[str]] = {}
        self.copies_generator = False
        self.texts: set[str] = set()
        self.names: set[str] = set()
        self.watched: dict[object, Watched] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}

    def watch(self, values: Iterable[tuple[str, Any]], holder: Any = None) -> None:
        """A number is watched only where it can be rebound: as an attribute or a global of `holder`."""
        for name, value in values:
            owner = value if isinstance(value, CellType) else holder
            with contextlib.suppress(ValueError):  # The cell is empty.
                value = value.cell_contents if isinstance(value, CellType) else value
            if isinstance(value, CONTAINERS):
                self.watched.setdefault(id(value), (name, value, None))
            elif type(value) in NUMBERS and owner is not None:
                self.watched.setdefault((id(getattr(owner, "__globals__", owner)), name), (name, owner, name))

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | FunctionType) and (package := _exporter_of(obj)):
            self._note_module_of(obj)
            return stored.module_attribute, (package, obj.__name__)
        if isinstance(obj, type):
            return self._reduce_class(obj)
        if reduction := special_reduction(obj) or self._parcel.reduction_of(obj):
            return reduction
        if isinstance(obj, FunctionType):
            return self._reduce_function(obj)
        if isinstance(obj, CodeType):
            return marshal.loads, (marshal.dumps(obj),)  # cloudpickle would drop the file's name.
        if isinstance(obj, ModuleType):
            obj = whole_module(obj) if is_users_module(obj) else InstalledModule(obj.__name__)
        if isinstance(obj, InstalledModule):
            self.installed.update((obj.name, *obj.submodules))
            names = obj.name, obj.submodules
            return stored.installed_module, names, obj.attributes, None, None, stored.fill_module
        if isinstance(obj, ModulePart):
            self.users_modules.add(obj.module.__name__)
            self.watch((f"{obj.module.__name__}.{name}", one) for name, one in obj.attributes.items())
            arguments = (obj.module.__name__, _location_of(obj.module))
            return stored.users_module, arguments, obj.attributes, None, None, stored.fill_module
        kind = type(obj)
        self.copies_generator |= (str(kind.__module__).partition(".")[0], kind.__name__) in _GENERATORS
        if _is_plain_instance(obj) and len(self.watched) < MAX_WATCHED:
            self.watch(vars(obj).items(), obj)
        if callable(obj) or _exporter_of(kind):  # Compiled functions pickle by name.
            self._note_module_of(obj)
        return NotImplemented

    def _note_module_of(self, obj: Any) -> None:
        name = getattr(obj, "__module__", None)
        if isinstance(name, str) and name in sys.modules and not is_users_module(sys.modules[name]):
            self.installed.add(name)

    def _reduce_class(self, cls: type) -> Any:
        self._note_module_of(cls)
        if ships_by_name(cls):
            return NotImplemented
        with _by_value(sys.modules.get(cls.__module__)):
            reduction = super().reducer_override(cls)
        if reduction is NotImplemented:
            return reduction
        self.classes.append(cls)
        if len(reduction) < 3:  # A type of the interpreter's own, which has no state.
            return reduction
        build, arguments, (attributes, slots), *rest = reduction
        self.watch((f"{cls.__name__}.{name}", one) for name, one in attributes.items() if name[:1] != "_")
        return build, arguments, (with_plain_annotations(cls, attributes), slots), *rest

    def _reduce_function(self, function: FunctionType) -> Any:
        if ships_by_name(function):
            self._note_module_of(function)
            return NotImplemented
        captured = capture(function)
        self.imported_names.update(captured.imported_names)
        self._note_source(function.__code__.co_filename)
        if is_users_function(function):
            references = references_in(function.__code__)
            self.texts |= references.texts
            self.names |= references.names
            self.watch([*captured.globals.items(), *captured.cells.items()], function)
            parameters = function.__code__.co_varnames[: function.__code__.co_argcount]
            self.watch(zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False))
        home: Any = captured.home
        if home is None:
            names = {key: function.__globals__.get(key) for key in ("__name__", "__package__")}
            home = self._namespaces.setdefault(id(function.__globals__), names)
        elif is_users_module(home):
            home = ModulePart(home, {})
        attributes = {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES}
        state = {
            "globals": captured.globals,
            "imports": captured.imported_parts,
            "attributes": {**attributes, "__annotations__": annotations_of(function)},
        }
        arguments = (function.__code__, home, tuple(captured.cells.values()))
        return stored.new_function, arguments, state, None, None, stored.fill_function

    def _note_source(self, filename: str) -> None:
        """A notebook's cells are in no file, and a worker's tracebacks should still show their lines."""
        if filename in linecache.cache and filename not in self.sources and not os.path.exists(filename):
            self.sources[filename] = linecache.getlines(filename)


def _is_plain_instance(obj: Any) -> bool:
    """Of a class of the user's whose attributes are all pickled, as they are."""
    bases = type(obj).__mro__[:-1]
    is_plain = not any(ships_by_name(base) or not _PICKLING_HOOKS.isdisjoint(vars(base)) for base in bases)
    return is_plain and hasattr(obj, "__dict__")


def _exporter_of(definition: Any) -> str | None:
    """What this project exports goes by its public name, which no move of the source changes."""
    package = str(definition.__module__).partition(".")[0]
    is_exported = package in OWN_PACKAGES and definition.__qualname__ in getattr(
        sys.modules[package], "__all__", ()
    )
    return package if is_exported else None


def _location_of(module: ModuleType) -> dict[str, Any]:
    attributes = vars(module)
    location = {key: attributes[key] for key in ("__file__", "__package__") if attributes.get(key)}
    if "__path__" in attributes:
        location["__path__"] = list(attributes["__path__"])
    return location


@contextlib.contextmanager
def _by_value(module: ModuleType | None) -> Iterator[None]:
    is_registered = module and module.__name__ in cloudpickle.list_registry_pickle_by_value()
    if module is None or is_registered or not is_users_module(module):
        yield
        return
    cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(module)
