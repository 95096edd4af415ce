"""What all views share."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Sequence

import pyarrow as pa

from ...fs.interface import AnyPath
from ..source import Source


class View(Source):
    def __init__(self, inner: Source, schema: pa.Schema, rows: int) -> None:
        self.inner = inner
        self.schema = schema
        self.rows = rows
        self.size = inner.size * rows // max(inner.rows, 1)

    def _over(self, inner: Source) -> View:
        view = copy.copy(self)
        view.inner = inner
        return view

    def check(self) -> None:
        self.inner.check()

    def paths(self) -> list[str]:
        return self.inner.paths()

    def on_disk(self, folder: AnyPath) -> Source:
        return self._over(self.inner.on_disk(folder))

    def pruned(self, names: Sequence[str]) -> Source:
        return self._over(self.inner.pruned(names))

    def narrowed(self, names: Sequence[str]) -> Source:
        return self._over(self.inner.narrowed(names))

    def _narrowed_to_schema(self) -> Source:
        """For a view that has columns of its own, and needs all those that its schema names."""
        wanted = set(self.schema.names)
        return self._over(self.inner.narrowed([name for name in self.inner.schema.names if name in wanted]))


class Compound(Source):
    """Made of several sources."""

    @abstractmethod
    def _all_parts(self) -> list[Source]: ...

    def check(self) -> None:
        for part in self._all_parts():
            part.check()

    def paths(self) -> list[str]:
        return [path for part in self._all_parts() for path in part.paths()]
