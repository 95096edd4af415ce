"""The schema of a job whose calls are made as in `datasets`, from the feature that each step gave each column."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from ..errors import Unmatched
from .facts import INPUT, TYPED, Facts, Form
from .kinds import BOOL, BYTES, DECIMAL, FLOAT, INT, NULL, OTHER, STRING
from .pickled import PICKLED_TYPE
from .tables import SchemaRules

NULL_FEATURE = {"dtype": "null", "_type": "Value"}
PICKLED = {"_type": "Pickled"}
"""In place of a feature, for values that only the writer of `datasets` can give one."""

# A column's form has its feature as the kind, and the origin `PYTHON` if the stored values give back the returned
# ones. The forms of whole results have these origins, and the names of their columns as the kind.
NOTHING, MAPPING, TABLE = "nothing", "mapping", "table"
SORT = "sort"
"""The origin of a declared column's further forms, with the kinds that were returned. Their mix changes a cast."""
DREW = Form("", "drew")
"""Beside the form of a result: the function drew random numbers."""
DRAWS = "the function draws random numbers, which a seed of the script's may decide"


class _Clash(Exception):
    pass


def _joined(first: Any, second: Any) -> Any:
    if first == second or NULL_FEATURE in (first, second):
        return second if first == NULL_FEATURE else first
    if not (isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()):
        raise _Clash
    return {key: _joined(first[key], second[key]) for key in first}


def common_feature(features: Iterable[Any]) -> Any:
    """`PICKLED`, unless they differ only where some have seen nothing but None."""
    try:
        return functools.reduce(_joined, features, NULL_FEATURE)
    except _Clash:
        return PICKLED


def sort_of(kind: str) -> str:
    return INT if kind in (FLOAT, DECIMAL) else kind if kind in (NULL, BOOL, INT, STRING, BYTES) else OTHER


def _in_order(forms: Mapping[Form, int]) -> list[Form]:
    """The first one orders the keys of a dict."""
    return sorted((form for form in forms if form.origin != SORT), key=lambda form: (forms[form], form))


def shape_of(facts: Facts) -> str | None:
    """What the function returned. None if that has been no row so far."""
    shapes = {form: row for form, row in facts.forms.items() if form != DREW}
    if len(shapes) > 1:
        first, second = sorted(shapes.values())[:2]
        raise Unmatched(f"the function returns other columns for row {second} than for row {first}")
    return next((form.origin for form in shapes), None)


@dataclass(frozen=True)
class TheirRules(SchemaRules):
    features: dict[str, Any] = field(default_factory=dict)

    def feature_of(self, name: str, forms: Mapping[Form, int]) -> Any:
        """Of a column whose values have these forms. With none, it is the input's own."""
        each = [
            self.features[name] if form.origin == INPUT else json.loads(form.kind)
            for form in _in_order(forms)
        ]
        return common_feature(each) if each else self.features[name]

    def schema(self, facts: Facts) -> pa.Schema:
        """In the types that hold the values, and without features. Raises `Unmatched`."""
        shape_of(facts)
        names = sorted(facts.fields, key=lambda name: (facts.fields[name].position, name))
        return pa.schema([(name, self._type(name, facts.fields[name])) for name in names])

    def _type(self, name: str, facts: Facts) -> pa.DataType:
        sorts = {sort_of(form.kind) for form in facts.forms if form.origin in (SORT, INPUT)}
        if len(sorts - {NULL}) > 1:
            raise Unmatched(f"column {name!r} has values of several sorts, to be cast to one feature")
        if self.feature_of(name, facts.forms) != PICKLED:
            types = [form.type for form in _in_order(facts.forms)] or [self.source_fields[name].type]
            schemas = [pa.schema({name: one}) for one in types]
            return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        if any(form.origin == TYPED for form in facts.forms):
            raise Unmatched(f"column {name!r} has arrays, media or typed numbers of several types")
        return PICKLED_TYPE
