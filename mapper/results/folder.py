"""Every change to a result's folder. The caller is its one writer.

A crash between any two steps here leaves a folder that the next writer can take up.
"""

import contextlib
import dataclasses
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from ..errors import OutputError
from ..fs.interface import PRIVATE, UNCOMMITTED_SUFFIX, AnyPath
from . import reads
from .converted import CONVERTED_FILES
from .documents import Document, Manifest, Publication, StopReport, StoredJob, read_document, to_bytes
from .journal import JournalWriter, Record
from .layout import READS_NAME, SHARD_NAME, WORK_NAME, Layout, shard_names

_STAGED_NAME = re.compile(rf"{SHARD_NAME.pattern}({re.escape(UNCOMMITTED_SUFFIX)})?")
_READS_NAME = re.compile(rf"{reads.FILE_NAME.pattern}({re.escape(UNCOMMITTED_SUFFIX)})?")
_SPILLED_NAME = re.compile(rf"[0-9a-f]{{32}}\.(arrows|indices)({re.escape(UNCOMMITTED_SUFFIX)})?")


def check_is_ours(layout: Layout) -> None:
    """An output must be new, empty, or hold a job."""
    if not layout.root.exists() or any(
        one.exists() for one in (layout.manifest, layout.job, layout.publication)
    ):
        return
    if not layout.root.is_dir():
        raise OutputError(f"{layout.root} is a file, and output= must name a folder. Choose another path.")
    harmless = (WORK_NAME, READS_NAME, "lost+found")
    names = sorted(
        one.name for one in layout.root.iterdir() if one.name not in harmless and one.name[0] != "."
    )
    # Another writer may have published between the two looks.
    if names and not layout.publication.exists() and not layout.manifest.exists():
        raise OutputError(
            f"{layout.root} holds files that are not a result ({names[0]!r}). Choose a new or empty folder."
        )


class Folder:
    """Shards are staged, synced and renamed; or, where nothing can be renamed, written in their place."""

    def __init__(self, layout: Layout, durable: bool) -> None:
        self.layout, self._fs = layout, layout.fs
        self.durable = durable or not self._fs.needs_sync
        self.journal = JournalWriter(layout.journal, durable)

    def start_over(self, stored: StoredJob, inherited: Sequence[Record]) -> None:
        """Drop any job in progress and begin `stored`, with segments taken over from the finished result."""
        self._remove([self.layout.function, self.layout.job])
        self.layout.staging.mkdir(exist_ok=True)
        self._sync(self.layout.staging, self.layout.work)
        self.journal.replace(inherited)
        self.carry_on(stored)
        self._sync(self.layout.root, self.layout.root.parent)

    def carry_on(self, stored: StoredJob) -> None:
        """Make `stored` the job that the journal's segments belong to."""
        # The old function goes first, so that it can never be resumed as the new job.
        self._remove([self.layout.function])
        self.layout.staging.mkdir(exist_ok=True)
        self.describe(stored)

    def describe(self, stored: StoredJob) -> None:
        self._write(self.layout.job, stored)

    def store_function(self, chunks: Iterable[bytes]) -> None:
        # Private: a function may have captured a secret.
        with self._fs.replacing(self.layout.function, durable=self.durable, mode=PRIVATE) as file:
            file.writelines(chunks)

    def sweep(self, keep: Iterable[Record]) -> None:
        """Delete what earlier runs left: staged shards that have no record, and why they stopped."""
        self._remove([self.layout.stop_report])
        kept = {part.path for record in keep for part in record.segment.parts}
        if not self._fs.can_rename and (finished := read_document(Manifest, self.layout.manifest)):
            kept.update(finished.shard_names)  # They lie among the staged ones.
        self._remove(path for path in own_files(self.layout.staging) if path.name not in kept)

    def bring_in(self, record: Record, origin: Layout) -> Record | None:
        """Stage another job's segment under new names. None if its files have gone meanwhile."""
        self.layout.staging.mkdir(exist_ok=True)
        parts = []
        for part, name in zip(record.segment.parts, shard_names(record.segment.start), strict=False):
            try:
                self._fs.copy(origin.locate(part.path), self.layout.staging / name, durable=self.durable)
            except FileNotFoundError:
                return None
            parts.append(dataclasses.replace(part, path=name))
        for name in filter(reads.FILE_NAME.fullmatch, record.segment.reads or ()):
            if not (self.layout.reads / name).exists():
                self.layout.reads.mkdir(exist_ok=True)
                with contextlib.suppress(FileNotFoundError):  # Then the segment is found stale.
                    self._fs.copy(origin.reads / name, self.layout.reads / name, durable=self.durable)
        return record.model_copy(update={"segment": dataclasses.replace(record.segment, parts=tuple(parts))})

    def note_stop(self, report: StopReport) -> None:
        self._remove(path for path in own_files(self.layout.staging) if path.suffix == UNCOMMITTED_SUFFIX)
        self._write(self.layout.stop_report, report)

    def commit(self, records: Sequence[Record], replaced: Iterable[Record] = ()) -> None:
        staging = self.layout.staging
        if not self._fs.can_rename:
            # What is replaced may be part of the finished result, so it stays until the next is published.
            self.journal.append(records)
            return
        for part in (part for record in records for part in record.segment.parts):
            written = self.layout.uncommitted(part.path)
            self._sync(written)
            self._fs.rename(written, staging / part.path)
        self._sync(staging)
        self.journal.append(records)
        self._remove(staging / part.path for record in replaced for part in record.segment.parts)

    def publish(self, manifest: Manifest, old: Manifest | None) -> None:
        if not self._fs.can_rename:
            self._leave_only(manifest, old)
        replaced = set(old.shard_names if old else ()) - set(manifest.shard_names)
        publication = Publication(manifest=manifest, replaced=tuple(sorted(replaced)))
        self._write(self.layout.publication, publication)
        self._carry_out(publication)

    def _leave_only(self, manifest: Manifest, old: Manifest | None) -> None:
        names, present = set(manifest.shard_names), own_files(self.layout.root)
        for name in sorted(names - {path.name for path in present}):
            raise OutputError(
                f"the shard {self.layout.root / name} is gone. Was a second job writing there? "
                "The store has no lock to keep it out. Run the same call again, alone."
            )
        kept = names.union(old.shard_names if old else ())
        self._remove(path for path in present if path.name not in kept)

    def finish_publishing(self) -> None:
        if publication := read_document(Publication, self.layout.publication):
            self._carry_out(publication)

    def _carry_out(self, publication: Publication) -> None:
        layout = self.layout
        for name in publication.manifest.shard_names if self._fs.can_rename else ():
            with contextlib.suppress(FileNotFoundError):  # Moved already.
                self._fs.rename(layout.staging / name, layout.root / name)
        self._sync(layout.root)
        self._write(layout.manifest, publication.manifest)
        self._remove(layout.root / name for name in publication.replaced)
        self._empty(layout.reads, _READS_NAME, but=publication.manifest.references)
        self.drop_job()

    def drop_job(self) -> None:
        layout = self.layout
        for path in layout.notes:
            self._remove([path])
        self.journal.remove()
        if self._fs.can_rename:
            self._empty(layout.staging, _STAGED_NAME)
            documents = (*layout.notes, layout.journal, layout.publication, layout.manifest)
            self._remove(layout.work / (path.name + UNCOMMITTED_SUFFIX) for path in documents)
        self._empty(layout.inputs, _SPILLED_NAME)
        # Last, and only once the job is gone for good: until then the next writer comes back here.
        self._sync(layout.work)
        self._remove([layout.publication])

    def drop_everything(self) -> None:
        """For a folder in the cache, whose manifest may be unreadable: its files are known by their names."""
        root = self.layout.root
        converted = [root / (name + end) for name in CONVERTED_FILES for end in ("", UNCOMMITTED_SUFFIX)]
        self._remove([self.layout.manifest, *own_files(root), *converted])
        self._empty(self.layout.reads, _READS_NAME)
        self.drop_job()

    def _write(self, path: AnyPath, document: Document) -> None:
        with self._fs.replacing(path, durable=self.durable, scratch=self.layout.work / path.name) as file:
            file.write(to_bytes(document))

    def _remove(self, paths: Iterable[AnyPath]) -> None:
        self._fs.each(lambda path: path.unlink(missing_ok=True), paths)

    def _empty(self, folder: AnyPath, names: re.Pattern[str], but: Container[str] = ()) -> None:
        self._remove(path for path in own_files(folder, names) if path.name not in but)
        with contextlib.suppress(OSError):
            folder.rmdir()

    def _sync(self, *paths: AnyPath) -> None:
        for path in paths if self.durable else ():
            with contextlib.suppress(PermissionError):  # A parent folder need not be readable.
                self._fs.sync(path)


def own_files(folder: AnyPath, names: re.Pattern[str] = _STAGED_NAME) -> list[AnyPath]:
    if isinstance(folder, Path) and (folder.is_symlink() or not folder.is_dir()):
        return []
    return [path for path in folder.iterdir() if names.fullmatch(path.name)]
