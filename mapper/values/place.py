"""Where in a row a value stands, and what type is expected there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from ..errors import SchemaError
from .kinds import LIST, MEDIA, STRUCT, item_field, kind_of

MAX_DEPTH = 60
"""Arrow's file readers stop at 64 levels."""

Locate = Callable[[int], int]
"""From an index among some values to the input row that the value came from."""


class Unstorable(SchemaError):
    """A value cannot be stored. Whoever knows its row adds that to the message."""


@dataclass(frozen=True)
class Place:
    path: str
    expected: pa.Field | None = None
    """The declared field, or else that of the input column which is being overwritten."""
    is_declared: bool = False
    depth: int = 0

    @property
    def expected_kind(self) -> str | None:
        return None if self.expected is None else kind_of(self.expected.type)

    def item(self) -> Place:
        is_list = self.expected is not None and self.expected_kind == LIST
        return self._inner("[]", item_field(self.expected.type) if is_list and self.expected else None)

    def child(self, name: str) -> Place:
        found = None
        if self.expected is not None and self.expected_kind in (STRUCT, *MEDIA):
            index = self.expected.type.get_field_index(name)
            found = self.expected.type.field(index) if index >= 0 else None
        return self._inner(f".{name}", found)

    def _inner(self, step: str, expected: pa.Field | None) -> Place:
        if self.depth >= MAX_DEPTH:
            raise replace(self, path=self.path[:40]).refuse(f"it is nested more than {MAX_DEPTH} levels deep")
        return Place(self.path + step, expected, self.is_declared and expected is not None, self.depth + 1)

    def refuse(self, reason: str) -> Unstorable:
        return Unstorable(f"column {self.path!r} cannot be stored: {reason}.")
