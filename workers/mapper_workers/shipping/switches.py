"""The settings that a script has made on libraries and on its own modules, which a new process would not have."""

import functools
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from .. import stored
from .assignments import Script
from .capture import ModulePart
from .contents import is_reached_from
from .disk import DiskImports
from .excerpts import is_settings
from .origins import OWN_PACKAGES, is_users_module

_OF_THE_PROCESS = {
    *("sys", "os", "posix", "builtins", "logging", "warnings", "tempfile", "threading", "multiprocessing"),
    *("gc", "signal", "faulthandler", "traceback", "linecache", "importlib", "IPython", *OWN_PACKAGES),
}
"""What is set on these is about where the caller runs and reports, and not about values."""

_ALWAYS_IN_REACH = ("PIL", "numpy")
"""Rows themselves are made of their objects."""
_BY_THREAD = ("decimal", "numpy", "torch")
_HARMLESS_CALL = re.compile(
    r"_(grad_enabled|default_(dtype|device|tensor_type)|matmul_precision|printoptions|option|deterministic_algorithms)$"
    r"|_autocast_|^PIL\.Image\.|_opener$|seed|thread|cpu_count|verbos|logg|handler|progress|start_method|cach|sharing"
)
"""What it sets is carried, or is about the run."""
_DATA = (type(None), int, float, str, bytes, tuple, list, dict, set, frozenset, PurePath)


class Switch(NamedTuple):
    """Unpickling one sets it."""

    module: str
    path: tuple[str, ...]
    """From the module to the attribute to assign, or with `is_call` to the function to call."""
    value: Any
    is_call: bool = False
    """Then `value` is the positional and the keyword arguments."""
    counts: bool = True
    """For a job's identity. Not if it only decides whether a row raises, and tools set it unasked."""

    @property
    def name(self) -> str:
        first = self.value[0][:1] if self.is_call and len(self.value[0]) > 1 else ()
        return ".".join((self.module, *self.path, *map(str, first)))

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.set_switch, self[:4]


def script_state(
    script: Script, packages: Iterable[str], on_disk: DiskImports
) -> dict[str, Switch | ModulePart]:
    """By name, what can matter to code that uses these installed packages, and imports these modules."""
    found: dict[str, Switch | ModulePart] = {}
    switches = list(_known())
    parts = {
        (module, name) for module in on_disk.in_memory for name in _data_among(module, on_disk.names_read)
    }
    for one in script.assignments():
        if one.module in on_disk.in_memory:
            parts.add((one.module, one.attributes[0]))
        elif not is_users_module(sys.modules[one.module]):
            switches.append(Switch(*one))
    for module_name, name in sorted(parts):
        module = sys.modules[module_name]
        found[f"{module_name}.{name}"] = ModulePart(module, {name: getattr(module, name)})
    used = {name.partition(".")[0] for name in (*packages, *on_disk.installed)}
    is_in_reach = functools.cache(functools.partial(_is_in_reach, used))
    switches = [one for one in switches if is_in_reach(one.module.partition(".")[0])]
    return found | {one.name: one for one in (*switches, *_limits())} | dict(_error_filters(is_in_reach))


def _is_in_reach(used: set[str], top_name: str) -> bool:
    is_always = top_name in _ALWAYS_IN_REACH or top_name in sys.stdlib_module_names
    return top_name not in _OF_THE_PROCESS and (is_always or is_reached_from(top_name, used))


def calls_left_behind(
    script: Script, packages: Iterable[str], names: Collection[str], on_disk: DiskImports
) -> list[str]:
    """The script's calls that seem to set up one of these packages, but for the `names` that a worker has."""
    used = {name.partition(".")[0] for name in (*packages, *on_disk.installed)} - _OF_THE_PROCESS
    return [
        f"{call}()"
        for call in script.setup_calls(but_in=on_disk.digests)
        if call.partition(".")[0] in used
        and call.rpartition(".")[2] not in names
        and not _HARMLESS_CALL.search(call)
    ]


def _limits() -> Iterator[Switch]:
    if (depth := sys.getrecursionlimit()) > 1000:
        yield _call("sys", "setrecursionlimit", depth)._replace(counts=False)
    if (digits := getattr(sys, "get_int_max_str_digits", lambda: 4300)()) != 4300:
        yield _call("sys", "set_int_max_str_digits", digits)._replace(counts=False)


def _error_filters(is_in_reach: Callable[[str], bool]) -> Iterator[tuple[str, Switch]]:
    """A warning that is an error must be raised inside the function. Any other goes to the caller's filters."""
    is_needed = False
    filters: list[Any] = list(warnings.filters)
    for action, message, category, module, line in reversed(filters):
        home = getattr(category, "__module__", "").partition(".")[0]
        if (is_needed or action == "error") and (home == "builtins" or is_in_reach(home)):
            is_needed, counts = True, action == "error" and home != "builtins"
            text, where = (getattr(one, "pattern", one) or "" for one in (message, module))
            arguments = "error" if action == "error" else "default", text, category, where, line
            switch = _call("warnings", "filterwarnings", *arguments)._replace(counts=counts)
            yield f"the filter on {category.__name__} {text} {where}".strip(), switch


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
            stored.set_switch(*one[:4])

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


def _image_plugins(image: Any) -> _Readings:
    """Such as the one for HEIC files."""
    for name, (factory, accept) in list(image.OPEN.items()):
        if not factory.__module__.startswith("PIL."):
            endings = sorted(ending for ending, format in image.EXTENSION.items() if format == name)
            yield _call("PIL.Image", "register_open", name, factory, accept), True
            yield _call("PIL.Image", "register_extensions", name, endings), True
            yield _call("PIL.Image", "register_save", name, image.SAVE.get(name)), name in image.SAVE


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
    "PIL.Image": _image_plugins,
    "PIL.ImageFile": _image_file,
    "numpy": _numpy,
    "pandas._config.config": _pandas,
    "torch": _torch,
}
