"""What the functions of a cached result's steps looked like. Only the cache's owner can read it."""

import contextlib
import json
from collections.abc import Mapping
from typing import NamedTuple

from ..fs.interface import PRIVATE
from ..fs.vanishing import despite_removal
from .layout import Layout


class Definition(NamedTuple):
    source: str | None = None
    values: Mapping[str, str] = {}


def read_definitions(layout: Layout) -> dict[str, Definition]:
    """By the steps' ids."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        if path := layout.definitions:
            return {step: Definition(*one) for step, one in json.loads(path.read_bytes()).items()}
    return {}


def add_definitions(layout: Layout, definitions: Mapping[str, Definition]) -> None:
    if path := layout.definitions:
        merged = {**read_definitions(layout), **definitions}
        despite_removal(lambda: path.parent.mkdir(parents=True, exist_ok=True))
        with layout.fs.replacing(path, durable=False, mode=PRIVATE) as file:
            file.write(json.dumps(merged).encode())
