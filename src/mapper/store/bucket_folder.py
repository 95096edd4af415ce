"""A result's folder in S3, where nothing can be renamed or appended to, and an upload is durable.

Shards go straight to their final names. The journal is a folder, with an object for each commit.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ..errors import OutputError
from ..storage.paths import AnyPath
from ..storage.s3_path import S3Path
from ..workers.scratch import private_file
from . import journal
from .documents import Manifest, read_document
from .folder import Folder
from .journal import Record
from .layout import SHARD_NAME, Layout
from .segments import feed


class BucketFolder(Folder):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, durable=True)
        assert isinstance(layout.journal, S3Path)
        self._journal = layout.journal
        # A number is never used twice: an upload that seemed to fail may have arrived.
        self._numbers = itertools.count(journal.next_number(self._journal))

    def replace_journal(self, records: Iterable[Record]) -> None:
        journal.upload(self._journal, next(self._numbers), records, starts_anew=True)

    def commit(self, records: Sequence[Record], replaced: Iterable[Record] = ()) -> None:
        """What is replaced may be part of the finished result, so it stays until the next is published."""
        journal.upload(self._journal, next(self._numbers), records, starts_anew=False)

    def publish(self, manifest: Manifest, old: Manifest | None) -> None:
        names, present = set(manifest.shard_names), self._shards()
        for name in sorted(names - {path.name for path in present}):
            raise OutputError(
                f"the shard {self.layout.root / name} is gone. Was a second job writing there? "
                "S3 has no lock to keep it out. Run the same call again, alone."
            )
        kept = names.union(old.shard_names if old else ())
        self._remove(path for path in present if path.name not in kept)
        super().publish(manifest, old)

    @contextlib.contextmanager
    def function_file(self) -> Iterator[str]:
        """Fetched once, and not by every worker."""
        with private_file(lambda file: feed(file.write, self.layout.function)) as path:
            yield path

    def _shards(self) -> list[AnyPath]:
        return [path for path in self.layout.root.iterdir() if SHARD_NAME.fullmatch(path.name)]

    def _unpublished(self) -> list[AnyPath]:
        finished = read_document(Manifest, self.layout.manifest)
        published = set(finished.shard_names if finished else ())
        return [path for path in self._shards() if path.name not in published]

    def _copy(self, source: AnyPath, target: AnyPath) -> None:
        assert isinstance(source, S3Path)
        assert isinstance(target, S3Path)
        source.stat()  # A copy does not tell a missing object from other failures.
        source.copy_to(target)

    def _put_in_place(self, manifest: Manifest) -> None:
        """They are there already."""

    def _drop_records(self) -> None:
        self._journal.remove_tree()

    def _sync(self, *paths: AnyPath) -> None:
        """An upload that has ended is durable."""
