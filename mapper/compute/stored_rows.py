"""Read committed segments where they lie, whether or not their job has finished."""

import functools
from collections.abc import Sequence

import pyarrow as pa

from ..results.layout import Layout
from ..results.records import Record, places_of, range_of
from ..sources.source import Source
from ..values.facts import Facts
from ..values.tables import SchemaRules
from .strands import Loom, strands_of


def needs_input(records: Sequence[Record]) -> bool:
    return any(one.rows and (one.passed or not one.parts) for one in (record.segment for record in records))


class StoredLots:
    """Each lot of records gives its rows in input order, with all columns, and under one schema."""

    def __init__(
        self, lots: Sequence[Sequence[Record]], layout: Layout, source: Source, rules: SchemaRules
    ) -> None:
        """Unless the records need the input, `source` may have no rows."""
        self._lots, self._layout, self._source, self._rules = lots, layout, source, rules
        segments = [record.segment for lot in lots for record in lot]
        each = [frozenset(one.passed) for one in segments if one.rows]
        self.passed = frozenset.intersection(*each) if each else frozenset()
        facts = [Facts.unpack(one.facts) for one in segments]
        mixed = (lot for lot in lots if any(len(one.segment.passed) > len(self.passed) for one in lot))
        facts += (self._loom(lot).facts_of_filling() for lot in mixed)
        self.schema: pa.Schema = rules.schema(functools.reduce(Facts.merge, facts, Facts()))

    def _loom(self, lot: Sequence[Record]) -> Loom:
        start, stop = range_of(lot)
        pieces = list(zip((one.segment for one in lot), places_of(lot), strict=True))
        window = self._source.window(start, stop) if needs_input(lot) else self._source
        return Loom(*strands_of(pieces, start, self._layout), window, start, self._rules, self.passed)

    def rows_of(self, lot: Sequence[Record]) -> Source:
        loom = self._loom(lot)
        return loom.woven(loom.strands, self.schema)[0]
