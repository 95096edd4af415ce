"""The settings that a script has made on libraries and on its own modules, which a new process would not have."""

import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from .. import stored
from .assignments import assigned_on_modules
from .capture import ModulePart
from .contents import is_reached_from
from .disk import DiskImports
from .excerpts import is_settings
from .origins import OWN_PACKAGES, is_users_module

_OF_THE_PROCESS = {
    *("sys", "os", "posix", "builtins", "logging", "warnings", "tempfile", "threading", "multiprocessing"),
    *("signal", "faulthandler", "traceback", "linecache", "importlib", "IPython", *OWN_PACKAGES),
}
"""What is set on these is about where the caller runs and reports, and not about values."""

_ALWAYS_IN_REACH = ("PIL", "numpy")
"""Rows themselves are made of their objects."""
_BY_THREAD = ("decimal", "numpy", "torch")
_DATA = (type(None), int, float, str, bytes, tuple, list, dict, set, frozenset, PurePath)


class Switch(NamedTuple):
    """Unpickling one sets it."""

    module: str
    path: tuple[str, ...]
    """From the module to the attribute to assign, or with `is_call` to the function to call."""
    value: Any
    is_call: bool = False
    """Then `value` is the positional and the keyword arguments."""

    @property
    def name(self) -> str:
        first = self.value[0][:1] if self.is_call and len(self.value[0]) > 1 else ()
        return ".".join((self.module, *self.path, *map(str, first)))

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.set_switch, tuple(self)


def script_state(packages: Iterable[str], on_disk: DiskImports) -> dict[str, Switch | ModulePart]:
    """By name, what can matter to code that uses these installed packages, and imports these modules."""
    found: dict[str, Switch | ModulePart] = {}
    switches = list(_known())
    parts = {
        (module, name) for module in on_disk.in_memory for name in _data_among(module, on_disk.names_read)
    }
    for one in assigned_on_modules():
        if one.module in on_disk.in_memory:
            parts.add((one.module, one.attributes[0]))
        elif not is_users_module(sys.modules[one.module]):
            switches.append(Switch(*one))
    for module_name, name in sorted(parts):
        module = sys.modules[module_name]
        found[f"{module_name}.{name}"] = ModulePart(module, {name: getattr(module, name)})
    used = {name.partition(".")[0] for name in (*packages, *on_disk.installed)}
    tops = {one.module.partition(".")[0] for one in switches} - _OF_THE_PROCESS
    always = {*_ALWAYS_IN_REACH, *sys.stdlib_module_names}
    in_reach = {top for top in tops if top in always or is_reached_from(top, used)}
    return found | {one.name: one for one in switches if one.module.partition(".")[0] in in_reach}


def _data_among(module_name: str, names: set[str]) -> Iterator[str]:
    """Clients, locks and the like are better made afresh, by importing the module."""
    attributes = vars(sys.modules[module_name])
    for name in names & attributes.keys():
        if name[:2] != "__" and (isinstance(attributes[name], _DATA) or is_settings(attributes[name])):
            yield name


def thread_settings() -> Callable[[], None]:
    """Gives another thread of this process the settings of this one."""
    switches = [one for one in _known() if one.module in _BY_THREAD]

    def apply() -> None:
        for one in switches:
            stored.set_switch(*one)

    return apply


def _call(module: str, function: str, *arguments: Any, **keywords: Any) -> Switch:
    return Switch(module, (function,), (arguments, keywords), is_call=True)


def _known() -> Iterator[Switch]:
    """Those that are set by a call, or by another library, where they are not at their default."""
    for name, read in _READERS.items():
        if module := sys.modules.get(name):
            yield from (switch for switch, is_set in read(module) if is_set)


_Readings = Iterator[tuple[Switch, bool]]


def _decimal(decimal: Any) -> _Readings:
    context = decimal.getcontext().copy()
    context.clear_flags()  # They only record what has happened.
    traps = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
    usual = decimal.Context(28, decimal.ROUND_HALF_EVEN, -999_999, 999_999, 1, 0, [], traps)
    yield _call("decimal", "setcontext", context), repr(context) != repr(usual)


def _image_file(module: Any) -> _Readings:
    value = module.LOAD_TRUNCATED_IMAGES
    yield Switch("PIL.ImageFile", ("LOAD_TRUNCATED_IMAGES",), value), bool(value)


def _numpy(numpy: Any) -> _Readings:
    errors = {name: way for name, way in numpy.geterr().items() if way == "raise"}
    yield _call("numpy", "seterr", **errors), bool(errors)
    usual = {
        "precision": 8,
        "threshold": 1000,
        "edgeitems": 3,
        "linewidth": 75,
        "suppress": False,
        "legacy": False,
    }
    printing = {
        name: value for name, value in numpy.get_printoptions().items() if usual.get(name, value) != value
    }
    yield _call("numpy", "set_printoptions", **printing), bool(printing)


def _pandas(config: Any) -> _Readings:
    for name, option in config._registered_options.items():
        if (
            not name.startswith(("display.", "styler.", "plotting."))
            and name not in config._deprecated_options
        ):
            value = config.get_option(name)
            yield _call("pandas", "set_option", name, value), value != option.defval


def _torch(torch: Any) -> _Readings:
    dtype, device = torch.get_default_dtype(), str(torch.get_default_device())
    yield _call("torch", "set_grad_enabled", False), not torch.is_grad_enabled()
    yield _call("torch", "set_default_dtype", dtype), dtype != torch.float32
    yield _call("torch", "set_default_device", device), device != "cpu"
    yield (
        _call("torch", "use_deterministic_algorithms", True),
        torch.are_deterministic_algorithms_enabled()
        and (not torch.is_deterministic_algorithms_warn_only_enabled()),
    )
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set through `torch.backends`, by assignments that are found as such.
        precision = "highest"
    yield _call("torch", "set_float32_matmul_precision", precision), precision != "highest"
    for kind in ("cpu", "cuda") if hasattr(torch, "get_autocast_dtype") else ():
        is_on = torch.is_autocast_enabled(kind)
        yield _call("torch", "set_autocast_enabled", kind, True), is_on
        yield _call("torch", "set_autocast_dtype", kind, torch.get_autocast_dtype(kind)), is_on


def _python(_: Any) -> _Readings:
    if csv := sys.modules.get("csv"):
        yield _call("csv", "field_size_limit", csv.field_size_limit()), csv.field_size_limit() != 1 << 17
    if locale := sys.modules.get("locale"):
        for category in (locale.LC_COLLATE, locale.LC_MONETARY, locale.LC_NUMERIC, locale.LC_TIME):
            yield _call("locale", "setlocale", category, name := locale.setlocale(category)), name != "C"


_READERS = {
    "sys": _python,
    "decimal": _decimal,
    "PIL.ImageFile": _image_file,
    "numpy": _numpy,
    "pandas._config.config": _pandas,
    "torch": _torch,
}
