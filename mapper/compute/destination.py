"""Where a task writes its shards."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..fs.interface import AnyPath
from ..results.layout import Layout
from ..results.writer import ShardWriter


class Destination(NamedTuple):
    root: AnyPath
    durable: bool
    syncs: bool = False
    """For a worker on another machine, whose unwritten pages the coordinator's sync would not reach."""

    @contextlib.contextmanager
    def writer(self, start_row: int) -> Iterator[ShardWriter]:
        writer = self.open(start_row)
        try:
            yield writer
            self.finish(writer)
        except BaseException:
            writer.discard()
            raise

    def open(self, start_row: int) -> ShardWriter:
        return ShardWriter(Layout(self.root), start_row, self.durable)

    def finish(self, writer: ShardWriter) -> None:
        writer.close()
        for part in writer.parts if self.syncs else ():
            (layout := Layout(self.root)).fs.sync(layout.uncommitted(part.path))
