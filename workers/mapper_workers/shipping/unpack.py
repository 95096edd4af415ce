"""Load what `pack` wrote. This runs in a worker."""

import linecache
import pickle
import sys
from collections.abc import Mapping
from typing import Any

from .disk import ImportGuard


def unpack(path: str, classes: list[type], module_roots: Mapping[str, str]) -> Any:
    """Load the payload at `path`, and add the classes that came by value to `classes`."""
    with open(path, "rb") as file:
        notes = pickle.load(file)
        sys.meta_path.insert(0, ImportGuard(notes["digests"], notes["called_at_ns"], module_roots))
        for name, lines in notes["sources"].items():
            linecache.cache[name] = (0, None, lines, name)
        unpickler = pickle.Unpickler(file)
        payload = unpickler.load()
        classes.extend(unpickler.load())
    return payload
