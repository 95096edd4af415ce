"""What all views share."""

from __future__ import annotations

import copy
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
