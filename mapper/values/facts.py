"""What some rows showed about one field. Merging facts gives the same in any order and any grouping."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import pyarrow as pa

from .kinds import field_from_bytes, field_to_bytes

PYTHON, TYPED, INPUT = "python", "typed", "input"
OLD_COLUMN_ROW = -1
"""As the row in a column's position, puts it before every new column."""
MAX_DISTINCT = 257
"""One more than an 8-bit dictionary can number."""


class Form(NamedTuple):
    """One way in which values appeared."""

    kind: str
    origin: str
    """`PYTHON` values have no type of their own, `TYPED` ones (NumPy, Arrow) do, `INPUT` ones were kept."""
    field_bytes: bytes = b""
    is_empty: bool = False
    """For arrays: an empty one adapts to its neighbours."""

    @classmethod
    def of(cls, kind: str, origin: str, type_or_field: Any, is_empty: bool = False) -> Form:
        is_field = isinstance(type_or_field, pa.Field)
        return cls(
            kind, origin, field_to_bytes(type_or_field if is_field else pa.field("", type_or_field)), is_empty
        )

    @property
    def field(self) -> pa.Field:
        return field_from_bytes(self.field_bytes)

    @property
    def type(self) -> pa.DataType | None:
        return self.field.type if self.field_bytes else None


class Bound(NamedTuple):
    value: int
    row: int


@dataclass
class Facts:
    forms: dict[Form, int] = field(default_factory=dict)
    """Each form with the first input row that showed it."""
    count: int = 0
    """Values that were not null."""
    item_slots: int = 0
    """Items in all the lists, null or not."""
    lowest: Bound | None = None
    highest: Bound | None = None
    misfits: bool = False
    """Some value does not fit the type of the input column that it overwrites."""
    distinct: frozenset[str] = frozenset()
    """Only under an 8-bit dictionary, and at most `MAX_DISTINCT`."""
    position: tuple[int, int] = (0, 0)
    """Orders a field among its siblings: the row in which it first appeared, then its place there."""
    opening: tuple[int, int] | None = None
    """Only where calls are made as in `datasets`: the first input row that gave values, and how many came with it."""
    item: Facts | None = None
    fields: dict[str, Facts] = field(default_factory=dict)

    def merge(self, other: Facts) -> Facts:
        forms = dict(self.forms)
        for form, row in other.forms.items():
            forms[form] = min(row, forms.get(form, row))
        fields = dict(self.fields)
        for name, facts in other.fields.items():
            fields[name] = fields[name].merge(facts) if name in fields else facts
        return Facts(
            forms=forms,
            count=self.count + other.count,
            item_slots=self.item_slots + other.item_slots,
            lowest=min(filter(None, (self.lowest, other.lowest)), default=None),
            highest=max(filter(None, (self.highest, other.highest)), key=_high_and_early, default=None),
            misfits=self.misfits or other.misfits,
            distinct=capped(self.distinct | other.distinct) if other.distinct else self.distinct,
            position=min(self.position, other.position),
            opening=min(filter(None, (self.opening, other.opening)), default=None),
            item=self.item.merge(other.item) if self.item and other.item else self.item or other.item,
            fields=fields,
        )

    def shifted(self, rows: int) -> Facts:
        """The same facts of rows that have moved in the input."""
        row, place = self.position
        return replace(
            self,
            forms={form: first + rows for form, first in self.forms.items()},
            lowest=self.lowest and self.lowest._replace(row=self.lowest.row + rows),
            highest=self.highest and self.highest._replace(row=self.highest.row + rows),
            position=(row if row == OLD_COLUMN_ROW else row + rows, place),
            opening=self.opening and (self.opening[0] + rows, self.opening[1]),
            item=self.item and self.item.shifted(rows),
            fields={name: facts.shifted(rows) for name, facts in self.fields.items()},
        )

    def pack(self) -> str:
        return base64.b64encode(
            zlib.compress(json.dumps(self.to_json(), separators=(",", ":")).encode())
        ).decode()

    @classmethod
    def unpack(cls, packed: str) -> Facts:
        """Raises `ValueError` if it is damaged."""
        try:
            return cls.from_json(json.loads(zlib.decompress(base64.b64decode(packed))))
        except (zlib.error, TypeError, AttributeError) as error:
            raise ValueError(error) from None

    def to_json(self) -> dict[str, Any]:
        """Leaves out what has its default."""
        data = {
            **vars(self),
            "forms": [
                [form.kind, form.origin, base64.b64encode(form.field_bytes).decode(), form.is_empty, row]
                for form, row in sorted(self.forms.items())
            ],
            "distinct": sorted(self.distinct),
            "item": self.item and self.item.to_json(),
            "fields": {name: facts.to_json() for name, facts in self.fields.items()},
        }
        return {key: value for key, value in data.items() if value or (key == "item" and self.item)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Facts:
        row, place = data.get("position", (0, 0))
        return cls(
            forms={
                Form(kind, origin, base64.b64decode(encoded), is_empty): row
                for kind, origin, encoded, is_empty, row in data.get("forms", ())
            },
            count=data.get("count", 0),
            item_slots=data.get("item_slots", 0),
            lowest=Bound(*data["lowest"]) if "lowest" in data else None,
            highest=Bound(*data["highest"]) if "highest" in data else None,
            misfits=data.get("misfits", False),
            distinct=frozenset(data.get("distinct", ())),
            position=(row, place),
            opening=tuple(data["opening"]) if "opening" in data else None,
            item=cls.from_json(data["item"]) if "item" in data else None,
            fields={name: cls.from_json(facts) for name, facts in data.get("fields", {}).items()},
        )


def capped(distinct: Iterable[str]) -> frozenset[str]:
    return frozenset(sorted(distinct)[:MAX_DISTINCT])


def _high_and_early(bound: Bound) -> tuple[int, int]:
    return bound.value, -bound.row
