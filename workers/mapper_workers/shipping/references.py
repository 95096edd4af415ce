"""Read from bytecode which outside names a function uses, and what it imports."""

import dis
import functools
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

Chain = tuple[str, ...]
"""The attributes taken from a name: `("path", "join")` for `os.path.join`. Empty for the value itself."""

_GLOBAL_LOADS = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
_CELL_LOADS = {"LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"}
_ATTRIBUTE_USES = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"}


class Import(NamedTuple):
    name: str
    level: int
    members: tuple[str, ...]


@dataclass
class References:
    globals: dict[str, set[Chain]] = field(default_factory=dict)
    cells: dict[str, set[Chain]] = field(default_factory=dict)
    imports: list[Import] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    """Every global, attribute and imported name."""
    texts: set[str] = field(default_factory=set)


@functools.lru_cache(maxsize=4096)
def references_in(code: CodeType) -> References:
    found = References()
    _scan(code, found)
    return found


def _scan(code: CodeType, found: References) -> None:
    found.names.update(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, members = steps[index - 2].argval, steps[index - 1].argval
            found.imports.append(Import(step.argval, level, members or ()))
        elif step.opname in _GLOBAL_LOADS or step.opname in _CELL_LOADS:
            end = index + 1
            while steps[end].opname in _ATTRIBUTE_USES and steps[end - 1].opname != "STORE_ATTR":
                end += 1
            uses = found.globals if step.opname in _GLOBAL_LOADS else found.cells
            uses.setdefault(step.argval, set()).add(tuple(one.argval for one in steps[index + 1 : end]))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, found)
        else:
            members = constant if isinstance(constant, tuple | frozenset) else (constant,)
            found.texts.update(one for one in members if isinstance(one, str))
