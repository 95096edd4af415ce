"""Every change to a result's folder. The caller is its one writer.

A crash between any two steps here leaves a folder that the next writer can take up.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from ..errors import OutputError
from ..storage.paths import AnyPath, each
from .converted import FILE_NAME
from .documents import Document, Manifest, Publication, StopReport, StoredJob, read_document, to_bytes
from .files import PRIVATE, replacing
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
    names = sorted(
        one.name for one in layout.root.iterdir() if one.name not in harmless and one.name[0] != "."
    )
    # Another writer may have published between the two looks.
    if names and not layout.publication.exists() and not layout.manifest.exists():
        raise OutputError(
            f"{layout.root} holds files that are not a result ({names[0]!r}). Choose a new or empty folder."
        )


class Folder(ABC):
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

    @abstractmethod
    def replace_journal(self, records: Iterable[Record]) -> None: ...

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

    @abstractmethod
    def function_file(self) -> AbstractContextManager[str]:
        """The path of the stored function, for processes on this machine."""

    def sweep(self, keep: Iterable[Record]) -> None:
        """Delete what earlier runs left: staged shards that have no record, and why they stopped."""
        self._remove([self.layout.stop_report])
        kept = {part.path for record in keep for part in record.segment.parts}
        self._remove(path for path in self._unpublished() if path.name not in kept)

    def bring_in(self, record: Record, origin: Layout) -> Record | None:
        """Stage another job's segment under new names. None if its files have gone meanwhile."""
        self.layout.staging.mkdir(exist_ok=True)
        parts = []
        for part, name in zip(record.segment.parts, shard_names(record.segment.start), strict=False):
            try:
                self._copy(origin.locate(part.path), self.layout.staging / name)
            except FileNotFoundError:
                return None
            parts.append(dataclasses.replace(part, path=name))
        return record.model_copy(update={"segment": dataclasses.replace(record.segment, parts=tuple(parts))})

    def note_stop(self, report: StopReport) -> None:
        self._write(self.layout.stop_report, report)

    @abstractmethod
    def commit(self, records: Sequence[Record], replaced: Iterable[Record] = ()) -> None: ...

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
        self._put_in_place(publication.manifest)
        self._write(layout.manifest, publication.manifest)
        self._remove(layout.root / name for name in publication.replaced)
        self.drop_job()

    def drop_job(self) -> None:
        layout = self.layout
        for path in layout.notes:
            self._remove([path])
        self._drop_records()
        self._empty(layout.inputs)
        # Last, and only once the job is gone for good: until then the next writer comes back here.
        self._sync(layout.work)
        self._remove([layout.publication])

    def _write(self, path: AnyPath, document: Document) -> None:
        with replacing(path, durable=self.durable, scratch=self.layout.work) as file:
            file.write(to_bytes(document))

    def _remove(self, paths: Iterable[AnyPath]) -> None:
        each(lambda path: path.unlink(missing_ok=True), paths, remote=self.layout.is_remote)

    def _empty(self, folder: AnyPath) -> None:
        self._remove(own_files(folder))
        with contextlib.suppress(OSError):
            folder.rmdir()

    @abstractmethod
    def _unpublished(self) -> list[AnyPath]:
        """The shards that are not the finished result's."""

    @abstractmethod
    def _copy(self, source: AnyPath, target: AnyPath) -> None: ...

    @abstractmethod
    def _put_in_place(self, manifest: Manifest) -> None:
        """Give the shards their final paths."""

    @abstractmethod
    def _drop_records(self) -> None:
        """Delete the journal, and what was staged."""

    @abstractmethod
    def _sync(self, *paths: AnyPath) -> None: ...


def own_files(folder: AnyPath) -> list[AnyPath]:
    if isinstance(folder, Path) and (folder.is_symlink() or not folder.is_dir()):
        return []
    return [path for path in folder.iterdir() if _STAGED_NAME.fullmatch(path.name)]
