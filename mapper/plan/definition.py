"""The function's source and small captured values, by which its owner can tell two versions apart."""

import contextlib
import inspect
import os
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from mapper_workers.shipping.references import references_in
from mapper_workers.shipping.secrecy import Redactor, may_be_secret

from ..results.definitions import Definition
from .signature import Payload

MAX_VALUE_CHARS = 200
MAX_ITEMS = 10
MAX_VALUES = 30
MAX_SOURCE_CHARS = 20_000
_NUMBERS = (bool, int, float, type(None))


def _is_small(value: Any, depth: int = 2) -> bool:
    if type(value) in (list, tuple, dict) and depth and len(value) <= MAX_ITEMS:
        is_safe = type(value) is not dict or not any(may_be_secret(str(key)) for key in value)
        items = [*value, *value.values()] if type(value) is dict else value
        return is_safe and all(_is_small(item, depth - 1) for item in items)
    if type(value) is int:
        return value.bit_length() < MAX_VALUE_CHARS
    return type(value) in _NUMBERS or (
        isinstance(value, str | PurePath) and len(str(value)) <= MAX_VALUE_CHARS
    )


def small_values(values: Mapping[Any, Any]) -> dict[str, str]:
    """Without text that may be a credential."""
    redact = Redactor(os.environ)
    return {
        str(name): redact(repr(value))
        for name, value in values.items()
        if _is_small(value) and (type(value) in _NUMBERS or not may_be_secret(str(name)))
    }


def definition_of(payload: Payload) -> Definition:
    fn, values = payload.unwrapped()
    owner = getattr(fn, "__self__", fn)
    if not inspect.isroutine(owner) and not isinstance(owner, type):
        values = {**{f"self.{name}": one for name, one in getattr(owner, "__dict__", {}).items()}, **values}
    defined = fn if inspect.isroutine(fn) or isinstance(fn, type) else type(fn)
    source = None
    with contextlib.suppress(Exception):  # It parses a file, which may have gone or been edited.
        source = Redactor(os.environ)(textwrap.dedent(inspect.getsource(defined)))[:MAX_SOURCE_CHARS]
    members = vars(defined).values() if isinstance(defined, type) else [getattr(defined, "__func__", defined)]
    captured = {
        name: one for member in members if inspect.isfunction(member) for name, one in _captured(member)
    }
    return Definition(source, dict(list(small_values({**values, **captured, **values}).items())[:MAX_VALUES]))


def _captured(function: Any) -> Iterator[tuple[str, Any]]:
    code, references = function.__code__, references_in(function.__code__)
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    found = [
        (name, function.__globals__.get(name, inspect), chains) for name, chains in references.globals.items()
    ]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            found.append((name, cell.cell_contents, references.cells.get(name, set())))
    for name, value, chains in found:
        yield name, value
        for attribute in sorted(chain[0] for chain in chains if chain):
            yield f"{name}.{attribute}", inspect.getattr_static(value, attribute, inspect)
