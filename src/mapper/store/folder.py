"""Every change to a result's folder. The caller holds the folder's lock.

A crash between any two steps here leaves a folder that the next writer can take up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import OutputError
from . import journal
from .converted import FILE_NAME
from .documents import Document, Manifest, Publication, StopReport, StoredJob, read_document, to_bytes
from .files import PRIVATE, replacing, sync
from .journal import Record
from .layout import SHARD_NAME, UNCOMMITTED_SUFFIX, WORK_NAME, Layout, shard_names

_STAGED_NAME = re.compile(
    rf"(?:{SHARD_NAME.pattern}|[0-9a-f]{{32}}\.(?:arrows|indices)|{re.escape(FILE_NAME)})(?:{re.escape(UNCOMMITTED_SUFFIX)})?"
)


def check_is_ours(layout: Layout) -> None:
    """An output must be new, empty, or hold a job."""
    if (
        not layout.root.exists()
        or layout.manifest.exists()
        or layout.job.exists()
        or layout.publication.exists()
    ):
        return
    if not layout.root.is_dir():
        raise OutputError(f"{layout.root} is a file, and output= must name a folder. Choose another path.")
    harmless = (WORK_NAME, "lost+found")
    names = sorted(name for name in os.listdir(layout.root) if name not in harmless and name[0] != ".")
    # Another writer may have published between the two looks.
    if names and not layout.publication.exists() and not layout.manifest.exists():
        raise OutputError(
            f"{layout.root} holds files that are not a result ({names[0]!r}). Choose a new or empty folder."
        )


class Folder:
    def __init__(self, layout: Layout, durable: bool) -> None:
        self.layout = layout
        self.durable = durable

    def start_over(self, stored: StoredJob, inherited: Sequence[Record]) -> None:
        """Drop any job in progress and begin `stored`, with segments taken over from the finished result."""
        self._remove([self.layout.function, self.layout.job])
        self.layout.staging.mkdir(exist_ok=True)
        self._sync(self.layout.staging, self.layout.work)
        self.replace_journal(inherited)
        self.carry_on(stored)
        self._sync(self.layout.root, self.layout.root.parent)

    def replace_journal(self, records: Iterable[Record]) -> None:
        with replacing(self.layout.journal, durable=self.durable) as file:
            file.writelines(journal.encode([record]) for record in records)

    def carry_on(self, stored: StoredJob) -> None:
        """Make `stored` the job that the journal's segments belong to."""
        # The old function goes first, so that it can never be resumed as the new job.
        self._remove([self.layout.function])
        self.layout.staging.mkdir(exist_ok=True)
        self._write(self.layout.job, stored)

    def store_function(self, chunks: Iterable[bytes]) -> None:
        # Private: a function may have captured a secret.
        with replacing(self.layout.function, durable=self.durable, mode=PRIVATE) as file:
            file.writelines(chunks)

    def sweep(self, keep: Iterable[Record]) -> None:
        """Delete what earlier runs left: staged shards that have no record, and why they stopped."""
        self._remove([self.layout.stop_report])
        kept = {part.path for record in keep for part in record.segment.parts}
        self._remove(path for path in _own_files(self.layout.staging) if path.name not in kept)

    def bring_in(self, record: Record, origin: Layout) -> Record | None:
        """Stage another job's segment under new names. None if its files have gone meanwhile."""
        self.layout.staging.mkdir(exist_ok=True)
        parts = []
        for part, name in zip(record.segment.parts, shard_names(record.segment.start), strict=False):
            source, target = origin.locate(part.path), self.layout.staging / name
            try:
                os.link(source, target)  # Shards never change, so two results can share one.
            except FileNotFoundError:
                return None
            except OSError:
                shutil.copyfile(source, target)
                self._sync(target)
            parts.append(dataclasses.replace(part, path=name))
        return record.model_copy(update={"segment": dataclasses.replace(record.segment, parts=tuple(parts))})

    def note_stop(self, report: StopReport) -> None:
        self._remove(path for path in _own_files(self.layout.staging) if path.suffix == UNCOMMITTED_SUFFIX)
        self._write(self.layout.stop_report, report)

    def commit(self, records: Sequence[Record], replaced: Iterable[Record] = ()) -> None:
        staging = self.layout.staging
        for part in (part for record in records for part in record.segment.parts):
            written = staging / (part.path + UNCOMMITTED_SUFFIX)
            self._sync(written)
            os.rename(written, staging / part.path)
        self._sync(staging)
        journal.append(self.layout.journal, records, durable=self.durable)
        self._remove(staging / part.path for record in replaced for part in record.segment.parts)

    def publish(self, manifest: Manifest, old: Manifest | None) -> None:
        replaced = set(old.shard_names if old else ()) - set(manifest.shard_names)
        publication = Publication(manifest=manifest, replaced=tuple(sorted(replaced)))
        self._write(self.layout.publication, publication)
        self._carry_out(publication)

    def finish_publishing(self) -> None:
        if publication := read_document(Publication, self.layout.publication):
            self._carry_out(publication)

    def _carry_out(self, publication: Publication) -> None:
        layout = self.layout
        for name in publication.manifest.shard_names:
            with contextlib.suppress(FileNotFoundError):  # Moved already.
                os.rename(layout.staging / name, layout.root / name)
        self._sync(layout.root)
        self._write(layout.manifest, publication.manifest)
        self._remove(layout.root / name for name in publication.replaced)
        self.drop_job()

    def drop_job(self) -> None:
        layout = self.layout
        files = [layout.function, layout.job, layout.journal, layout.damage_report, layout.stop_report]
        self._remove(files)
        for folder in (layout.staging, layout.inputs):
            self._remove(_own_files(folder))
            with contextlib.suppress(OSError):
                folder.rmdir()
        names = [path.name for path in (*files, layout.publication, layout.manifest)]
        self._remove(layout.work / (name + UNCOMMITTED_SUFFIX) for name in names)
        # Last, and only once the job is gone for good: until then the next writer comes back here.
        self._sync(layout.work)
        self._remove([layout.publication])

    def drop_everything(self) -> None:
        """For a folder in the cache, whose manifest may be unreadable: shards are known by their names."""
        self._remove([self.layout.manifest, *_own_files(self.layout.root)])
        self.drop_job()

    def _write(self, path: Path, document: Document) -> None:
        with replacing(path, durable=self.durable, scratch=self.layout.work) as file:
            file.write(to_bytes(document))

    def _sync(self, *paths: Path) -> None:
        for path in paths if self.durable else ():
            with contextlib.suppress(PermissionError):  # A parent folder need not be readable.
                sync(path)

    @staticmethod
    def _remove(paths: Iterable[Path]) -> None:
        for path in paths:
            path.unlink(missing_ok=True)


def _own_files(folder: Path) -> list[Path]:
    if not folder.is_dir() or folder.is_symlink():
        return []
    return [path for path in folder.iterdir() if _STAGED_NAME.fullmatch(path.name)]
