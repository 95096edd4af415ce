"""Load what `pack` wrote. This runs in a worker."""

import linecache
import os
import pickle
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from .disk import ImportGuard
from .shared_state import Watched

PAYLOAD_VARIABLE = "_MAPPER_PAYLOAD"


class Unpacked(NamedTuple):
    payload: Any
    classes: tuple[type, ...]
    """Those that came by value."""
    watched: list[Watched]


def unpack(path: str, module_roots: Mapping[str, str]) -> Unpacked:
    """Also makes the settings that the script had made."""
    with open(path, "rb") as file:
        notes = pickle.load(file)
        sys.meta_path.insert(0, ImportGuard(notes["digests"], notes["called_at_ns"], module_roots))
        for name, lines in notes["sources"].items():
            linecache.cache[name] = (0, None, lines, name)
        unpickler = pickle.Unpickler(file)
        payload, classes = unpickler.load(), unpickler.load()
        return Unpacked(payload, classes, unpickler.load()[0] if notes.get("has_state") else [])


def pass_on_to_children(path: str, module_roots: Mapping[str, str]) -> None:
    """See `spawned`."""
    os.environ[PAYLOAD_VARIABLE] = repr((path, dict(module_roots)))
    sys.modules["__main__"].__spec__ = ModuleSpec("mapper_workers.spawned", None)
