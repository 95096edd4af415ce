"""A result's folder on a disk: shards are staged, synced and renamed."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..storage.paths import AnyPath
from . import journal
from .documents import Manifest, StopReport
from .files import sync
from .folder import Folder, own_files
from .journal import Record
from .layout import UNCOMMITTED_SUFFIX


class DiskFolder(Folder):
    def replace_journal(self, records: Iterable[Record]) -> None:
        journal.replace(self.layout.journal, records, durable=self.durable)

    def note_stop(self, report: StopReport) -> None:
        self._remove(path for path in own_files(self.layout.staging) if path.suffix == UNCOMMITTED_SUFFIX)
        super().note_stop(report)

    def commit(self, records: Sequence[Record], replaced: Iterable[Record] = ()) -> None:
        staging = self.layout.staging
        for part in (part for record in records for part in record.segment.parts):
            written = self.layout.uncommitted(part.path)
            self._sync(written)
            os.rename(str(written), str(staging / part.path))
        self._sync(staging)
        journal.append(self.layout.journal, records, durable=self.durable)
        self._remove(staging / part.path for record in replaced for part in record.segment.parts)

    @contextlib.contextmanager
    def function_file(self) -> Iterator[str]:
        yield str(self.layout.function)

    def drop_everything(self) -> None:
        """For a folder in the cache, whose manifest may be unreadable: shards are known by their names."""
        self._remove([self.layout.manifest, *own_files(self.layout.root)])
        self.drop_job()

    def _unpublished(self) -> list[AnyPath]:
        return own_files(self.layout.staging)

    def _copy(self, source: AnyPath, target: AnyPath) -> None:
        try:
            os.link(str(source), str(target))  # Shards never change, so two results can share one.
        except FileNotFoundError:
            raise
        except OSError:
            shutil.copyfile(str(source), str(target))
            self._sync(target)

    def _put_in_place(self, manifest: Manifest) -> None:
        layout = self.layout
        for name in manifest.shard_names:
            with contextlib.suppress(FileNotFoundError):  # Moved already.
                os.rename(str(layout.staging / name), str(layout.root / name))
        self._sync(layout.root)

    def _drop_records(self) -> None:
        layout = self.layout
        self._remove([layout.journal])
        self._empty(layout.staging)
        names = [path.name for path in (*layout.notes, layout.journal, layout.publication, layout.manifest)]
        self._remove(layout.work / (name + UNCOMMITTED_SUFFIX) for name in names)

    def _sync(self, *paths: AnyPath) -> None:
        for path in paths if self.durable else ():
            with contextlib.suppress(PermissionError):  # A parent folder need not be readable.
                sync(Path(str(path)))
