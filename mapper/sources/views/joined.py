"""Several sources end to end, under one schema that widens as a job's results do."""

import bisect
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ...errors import SchemaError
from ...fs.interface import AnyPath
from ...stored import stored
from ...values.facts import TYPED, Facts
from ...values.features import ClassLabel, features_in, stored_field
from ...values.inherited import still_holds, without_false_labels
from ...values.kinds import same_type
from ...values.metadata import features_of, metadata_for, tagged_fields, with_features
from ...values.place import Place
from ...values.resolve import Conflict, resolve_type
from ...values.survey import survey
from ..scattered.routes import Route, end_to_end
from ..source import Indices, Source
from .columns import Projection, cast
from .view import Compound


def join(sources: Sequence[Source]) -> Source:
    """Reads rows only where a column's type differs among the sources, and then only that column."""
    if len(sources) == 1:
        return sources[0]
    schema = _common_schema(sources)
    parts = [part for one in sources for part in (one._parts if isinstance(one, Joined) else [one])]
    return Joined(schema, [part if _reads_as(part.schema, schema) else cast(part, schema) for part in parts])


def _reads_as(own: pa.Schema, common: pa.Schema) -> bool:
    return bool(own.remove_metadata().equals(common.remove_metadata(), check_metadata=True))


@stored
class Joined(Compound):
    def __init__(self, schema: pa.Schema, parts: Sequence[Source]) -> None:
        self.schema = schema
        self._hold(parts)

    def _hold(self, parts: Sequence[Source]) -> None:
        self._parts = list(parts)
        self._starts = [0, *itertools.accumulate(part.rows for part in parts)]
        self.rows = self._starts[-1]
        self.size = sum(part.size for part in parts)

    @property
    def parts(self) -> list[Source]:
        return self._parts

    def _with(self, parts: Sequence[Source]) -> Source:
        joined = copy.copy(self)
        joined._hold(parts)
        return joined

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Source, int, int]]:
        for index in range(
            bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)
        ):
            part, first = self._parts[index], self._starts[index]
            yield part, max(start - first, 0), min(stop - first, part.rows)

    def batches(self, start: int, stop: int) -> Iterator[pa.RecordBatch]:
        for part, first, last in self._overlaps(start, stop):
            yield from part.batches(first, last)

    def locate(self, row: int) -> tuple[pa.RecordBatch, int]:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._parts[number].locate(row - self._starts[number])

    def peek(self, row: int) -> list[Any] | None:
        number = bisect.bisect_right(self._starts, row) - 1
        return self._parts[number].peek(row - self._starts[number])

    def take_sorted(self, indices: Indices) -> Iterator[pa.RecordBatch]:
        done = 0
        while done < len(indices):
            number = bisect.bisect_right(self._starts, int(indices[done])) - 1
            end = int(np.searchsorted(indices, self._starts[number + 1]))
            yield from self._parts[number].take_sorted(indices[done:end] - self._starts[number])
            done = end

    def routes(self) -> list[Route]:
        filled = [part for part in self._parts if part.rows]
        return end_to_end([part.routes() for part in filled], [part.rows for part in filled])

    def window(self, start: int, stop: int) -> Source:
        return self._with([part.window(first, last) for part, first, last in self._overlaps(start, stop)])

    def on_disk(self, folder: AnyPath) -> Source:
        return self._with([part.on_disk(folder) for part in self._parts])

    def pruned(self, names: Sequence[str]) -> Source:
        # Down to the same columns in every part, so that their batches can be joined.
        return self._with([Projection(part, {name: name for name in names}) for part in self._parts])

    def describe(self) -> dict[str, Any]:
        return {"kind": "concat", "of": [part.describe() for part in self._parts]}

    def _all_parts(self) -> list[Source]:
        return self._parts


def _common_schema(sources: Sequence[Source]) -> pa.Schema:
    first = sources[0].schema
    if all(source.schema.equals(first, check_metadata=True) for source in sources):
        return first
    by_name: dict[str, list[pa.Field]] = {}
    for source in sources:
        for field in source.schema:
            by_name.setdefault(field.name, []).append(field)
    fields, mislabelled = [], set()
    tagged = [tagged_fields(source.schema) for source in sources]
    for name, found in by_name.items():
        typed = [field for field in found if not pa.types.is_null(field.type)] or found
        field = typed[0]
        if not all(same_type(one.type, field.type) for one in typed):
            field = stored_field(pa.field(name, _widened_type(name, sources)))
        as_read = [one[name] for one in tagged if name in one and not pa.types.is_null(one[name].type)]
        if (facts := _facts_against_labels(as_read, sources)) is not None:
            field = without_false_labels(field, facts)
            mislabelled.add(name)
        is_required = len(typed) == len(sources) and not any(one.nullable for one in typed)
        fields.append(field.with_nullable(not is_required))
    schema = pa.schema(fields)
    intact = {one.name: one.name for one in first if one.type == schema.field(one.name).type}
    features = {
        name: feature
        for source in reversed(sources)
        for name, feature in features_of(source.schema).items()
        if source.schema.get_all_field_indices(name)
        and source.schema.field(name).type == schema.field(name).type
    }
    kept = {name: features[name] for name in schema.names if name in features and name not in mislabelled}
    return with_features(schema.with_metadata(metadata_for(first, intact) or {}), kept)


def _facts_against_labels(fields: list[pa.Field], sources: Sequence[Source]) -> Facts | None:
    """Where class labels meet plain numbers that are none of theirs."""
    labels = {
        tuple(one for one in features_in(field) if isinstance(one, ClassLabel)): field for field in fields
    }
    named = [field for found, field in labels.items() if found]
    if len(named) > 1:
        raise SchemaError(
            f"column {named[0].name!r} has different class names in different datasets, so its numbers "
            "would mean different things. Map the labels to their names first."
        )
    if not named or len(labels) == 1:
        return None
    return None if still_holds(named[0], facts := _facts_of(named[0].name, sources)) else facts


def _facts_of(name: str, sources: Sequence[Source]) -> Facts:
    facts, place = Facts(), Place(name)
    starts = itertools.accumulate((source.rows for source in sources), initial=0)
    for source, row in zip(sources, starts, strict=False):
        if (field := tagged_fields(source.schema).get(name)) is None:
            continue
        facts = facts.merge(survey(pa.nulls(0), field, TYPED, place, row.__add__))
        for batch in source.pruned([name]).batches(0, source.rows):
            facts = facts.merge(survey(batch[name], field, TYPED, place, row.__add__))
            row += batch.num_rows
    return facts


def _widened_type(name: str, sources: Sequence[Source]) -> pa.DataType:
    try:
        return resolve_type(_facts_of(name, sources), Place(name))
    except Conflict as conflict:
        starts = [0, *itertools.accumulate(source.rows for source in sources)]
        numbers = [bisect.bisect_right(starts, row) - 1 for row in conflict.rows]
        names = [next(iter(sources[number].paths()), f"dataset {number}") for number in numbers]
        raise SchemaError(
            f"{conflict.finding} The rows are in {names[0]} and {names[1]}. Convert one of them first."
        ) from None
