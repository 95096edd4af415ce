"""Load what `pack` wrote. This runs in a worker."""

import linecache
import mmap
import os
import pickle
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import IO, Any, NamedTuple

from .disk import ImportGuard
from .shared_state import Watched

PAYLOAD_VARIABLE = "_MAPPER_PAYLOAD"
BLOCK_ALIGNMENT = 64
"""That of torch's and Arrow's own memory."""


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
        unpickler = pickle.Unpickler(file, buffers=_mapped_buffers(file, notes))
        payload, classes = unpickler.load(), unpickler.load()
        return Unpacked(payload, classes, unpickler.load()[0] if notes.get("has_state") else [])


def aligned(position: int) -> int:
    return position + -position % BLOCK_ALIGNMENT


def _mapped_buffers(file: IO[bytes], notes: dict[str, Any]) -> list[memoryview]:
    """Every worker shares their pages, and gets its own copy of a page that it writes to."""
    if not (places := notes.get("buffers")):
        return []
    whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    blocks = whole[aligned(file.tell() + notes["pickles_bytes"]) :]
    if len(blocks) < max(start + size for start, size in places):
        raise pickle.UnpicklingError("the stored function was cut short. Run the original call again.")
    return [blocks[start : start + size] for start, size in places]


def pass_on_to_children(path: str, module_roots: Mapping[str, str]) -> None:
    """See `spawned`."""
    os.environ[PAYLOAD_VARIABLE] = repr((path, dict(module_roots)))
    sys.modules["__main__"].__spec__ = ModuleSpec("mapper_workers.spawned", None)
