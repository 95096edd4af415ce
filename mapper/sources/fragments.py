"""A source made of fragments end to end."""

import bisect
import copy
import itertools
import operator
import os
import weakref
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ..fs.paths import fs_of
from ..stored import stored
from .cursors import open_cursors
from .fragment import Fragment, InputFile
from .scattered.routes import Leg, Route
from .source import BatchSource, Source


@stored
class FragmentSource(BatchSource):
    def __init__(self, schema: pa.Schema, fragments: Sequence[Fragment], description: dict[str, Any]) -> None:
        self.schema = schema
        self._description = description
        self._hold(fragments, range(sum(fragment.rows for fragment in fragments)))
        self._owner = os.urandom(8).hex()
        weakref.finalize(self, open_cursors.close_all, self._owner, self.paths()).atexit = False

    def __getstate__(self) -> dict[str, Any]:
        # Copies share one name: a worker's next task then finds its cursor where it was, and a function
        # that captures a dataset has the same fingerprint every time.
        return {**super().__getstate__(), "_owner": "pickled"}

    def _hold(self, fragments: Sequence[Fragment], span: range) -> None:
        self._fragments = list(fragments)
        self._starts = [0, *itertools.accumulate(fragment.rows for fragment in fragments)]
        self._span = span
        self.rows = len(span)
        self.size = sum(fragment.size for fragment in fragments) * self.rows // max(self._starts[-1], 1)

    def locate(self, row: int, wanted_rows: int = 1) -> tuple[pa.RecordBatch, int]:
        row += self._span.start
        index = bisect.bisect_right(self._starts, row) - 1
        return open_cursors.read(self._owner, self._fragments[index], row - self._starts[index], wanted_rows)

    def peek(self, row: int) -> list[Any] | None:
        row += self._span.start
        index = bisect.bisect_right(self._starts, row) - 1
        return open_cursors.peek(self._owner, self._fragments[index], row - self._starts[index])

    def routes(self) -> list[Route]:
        names = self.schema.names
        legs = [Leg(self._owner, fragment, names) for fragment in self._fragments]
        return [Route(names, legs, self._span.start)] if names else []

    def window(self, start: int, stop: int) -> Source:
        span = self._span[start:stop]
        first = bisect.bisect_right(self._starts, span.start) - 1
        skipped = self._starts[first]
        window = copy.copy(self)
        window._description = {}
        fragments = self._fragments[first : bisect.bisect_left(self._starts, span.stop)]
        window._hold(fragments, range(span.start - skipped, span.stop - skipped))
        return window

    def pruned(self, names: Sequence[str]) -> Source:
        fragments = [fragment.pruned(names) for fragment in self._fragments]
        if any(map(operator.is_, fragments, self._fragments)):
            return self
        if self._description or self._owner != "pickled":
            pruned = FragmentSource(self.schema, fragments, self._description)
        else:  # In a worker, so that its next task finds these cursors too.
            pruned = copy.copy(self)
            pruned._owner = f"pickled for {list(names)}"
        pruned._hold(fragments, self._span)
        return pruned

    def describe(self) -> dict[str, Any]:
        return self._description

    def check(self) -> None:
        for first in self._fragments[:1]:
            fs_of(first.path).each(operator.methodcaller("check"), self._fragments)

    def paths(self) -> list[str]:
        return [fragment.path for fragment in self._fragments]


def of_files(schema: pa.Schema, files: Sequence[InputFile]) -> Source:
    """Known by their stamps, and read as they are."""
    described = [{**vars(file.stamp), "rows": file.rows} for file in files]
    return FragmentSource(schema, files, {"kind": "files", "files": described})
