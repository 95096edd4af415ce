"""The steps that rebuild a shipment in a worker.

Stored functions name them in their pickles, so this module's name, and theirs and their signatures, are part
of the format.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any


def users_module(name: str, location: dict[str, Any]) -> ModuleType:
    """The worker's copy of one of the user's modules. It starts empty, and gains what is shipped."""
    if name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        location = _relocated(name, location)
        vars(module).update(location)
        if "__file__" in location:
            vars(module)["__getattr__"] = _fall_back_on_disk(name, location)
    return sys.modules[name]


def _guard() -> Any:
    """The `ImportGuard`, which a worker puts in place before it loads anything."""
    return next(finder for finder in sys.meta_path if getattr(finder, "is_import_guard", False))


def _relocated(name: str, location: dict[str, Any]) -> dict[str, Any]:
    """Where a module's files are on this machine."""
    if (root := _guard().roots.get(name.partition(".")[0])) is None:
        return location
    base = os.path.join(root, *name.split("."))
    file = os.path.join(base, "__init__.py") if "__path__" in location else f"{base}.py"
    moved = {"__file__": file, "__path__": [base]}
    return {key: moved.get(key, value) for key, value in location.items()}


def _fall_back_on_disk(name: str, location: dict[str, Any]) -> Callable[[str], Any]:
    """Serves attributes that were not shipped, which a module imported from disk may ask for."""
    loaded: list[ModuleType] = []

    def get_attribute(attribute: str) -> Any:
        if not loaded and (attribute == "__all__" or not attribute.startswith("__")):
            parent = sys.modules.get(name.rpartition(".")[0])
            spec = _guard().find_spec(name, getattr(parent, "__path__", None))
            if spec and spec.loader and spec.origin == location["__file__"]:
                loaded.append(importlib.util.module_from_spec(spec))
                spec.loader.exec_module(loaded[0])
                # Its functions must see the values that the caller's would.
                shipped = vars(sys.modules[name]).items()
                vars(loaded[0]).update({key: value for key, value in shipped if not key.startswith("__")})
                vars(loaded[0]).setdefault("__all__", [key for key in vars(loaded[0]) if key[0] != "_"])
        if loaded and hasattr(loaded[0], attribute):
            return getattr(loaded[0], attribute)
        raise AttributeError(f"module {name!r} has no attribute {attribute!r}")

    return get_attribute


def fill_module(module: ModuleType, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)


def installed_module(name: str, submodules: tuple[str, ...]) -> ModuleType:
    for one in (name, *submodules):
        if one not in sys.modules:
            importlib.import_module(one)
    return sys.modules[name]


def module_attribute(module_name: str, name: str) -> Any:
    return getattr(importlib.import_module(module_name), name)


def new_function(code: CodeType, home: ModuleType | dict[str, Any], cells: tuple[CellType, ...]) -> Any:
    namespace = home if isinstance(home, dict) else vars(home)
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(code, namespace, closure=cells)


def fill_function(function: FunctionType, state: dict[str, Any]) -> None:
    function.__globals__.update(state["globals"])
    for name, value in state["attributes"].items():
        setattr(function, name, value)


def new_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, state: tuple[Any]) -> None:
    (cell.cell_contents,) = state


def cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def dispatcher(default: Callable[..., Any]) -> Any:
    return functools.singledispatch(default)


def fill_dispatcher(function: Any, registry: dict[type, Callable[..., Any]]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def cached_property(function: Callable[..., Any], name: str | None) -> Any:
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


def untyped_storage(data: memoryview | bytearray) -> Any:
    """A mapped one is used where it lies. A small one is torch's own, so that it can grow."""
    torch = importlib.import_module("torch")
    if not data:
        return torch.UntypedStorage(0, device="cpu")
    storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return storage if isinstance(data, memoryview) else storage.clone()


def typed_storage(storage: Any, dtype: Any) -> Any:
    """What torch's own pickles rebuild a tensor from."""
    return module_attribute("torch", "TypedStorage")(wrap_storage=storage, dtype=dtype, _internal=True)


def set_switch(module_name: str, path: tuple[str, ...], value: Any, is_call: bool) -> None:
    if module_name not in sys.modules and not importlib.util.find_spec(module_name.partition(".")[0]):
        return  # Nothing on this machine can use the package.
    owner = functools.reduce(getattr, path[:-1], importlib.import_module(module_name))
    present: Any = getattr(owner, path[-1], None)
    if is_call:
        getattr(owner, path[-1])(*value[0], **value[1])
    elif type(value) in (list, dict, set) and isinstance(present, type(value)):
        # In place, since the library may hold it under other names too.
        present.clear()
        getattr(present, "extend" if type(value) is list else "update")(value)
    else:
        with contextlib.suppress(AttributeError):  # Then the caller did not assign it either.
            setattr(owner, path[-1], value)


def loguru_logger(options: tuple[Any, ...]) -> Any:
    logger = module_attribute("loguru", "logger")
    return type(logger)(logger._core, *options)
