"""Open a finished result. This reads its manifest and nothing else."""

import os
from dataclasses import dataclass

import pyarrow as pa

from ..errors import CorruptDataError, MapperError
from ..fs.errors import reading
from ..fs.interface import AnyPath
from ..fs.paths import fs_of, stamp_of
from ..results.documents import Manifest, read_document
from ..results.layout import Layout
from ..stored import stored
from ..values.kinds import schema_from_bytes
from .formats.arrow import FileReader
from .fragment import Fragment, Reader
from .fragments import FragmentSource
from .options import LoadSettings
from .packed import PackedFile
from .source import Source


@stored
@dataclass(frozen=True)
class Shard(Fragment):
    folder: str
    name: str
    rows: int
    size: int

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.name}"

    def open(self) -> Reader:
        reader = FileReader(self.path)
        if reader.seek_rows[-1] != self.rows:
            raise pa.ArrowInvalid(f"it has {reader.seek_rows[-1]:,} rows instead of {self.rows:,}")
        return reader

    def _present_size(self, is_open: bool) -> int:
        return os.stat(self.path).st_size

    def check(self, *, is_open: bool = False) -> None:
        try:
            size = self._present_size(is_open)
        except FileNotFoundError:
            if is_open:
                return  # The mapping still holds the old rows.
            raise CorruptDataError(
                f"the shard {self.path} is missing. If the result was replaced or moved since it was opened, "
                "load it again. Otherwise run its job again, which recomputes only what is missing."
            ) from None
        if size != self.size:
            raise self.unreadable(ValueError(f"it has {size:,} bytes instead of {self.size:,}"))

    def unreadable(self, error: Exception) -> MapperError:
        return CorruptDataError(
            f"the shard {self.path} is damaged: {error}. Run `mapper verify` on its folder, then its job "
            "again, which recomputes only the damaged shards."
        )


@stored
class RemoteShard(Shard):
    def _present_size(self, is_open: bool) -> int:
        if is_open:
            return self.size  # Nothing is mapped, and a fetch that comes short says so.
        with reading():
            return stamp_of(self.path).size


def is_result(folder: AnyPath) -> bool:
    layout = Layout(folder)
    return layout.manifest.exists() or layout.work.is_dir()


def finished_manifest(folder: AnyPath) -> Manifest:
    manifest = read_document(Manifest, Layout(folder).manifest)
    if manifest is None:
        raise CorruptDataError(
            f"{folder} holds an unfinished job. Run the same call again, or `mapper resume`, to finish it."
        )
    return manifest


def result_source(folder: AnyPath, manifest: Manifest, settings: LoadSettings) -> Source:
    root = str(folder)
    entries = ((root, part.path, part.rows, part.size) for one in manifest.segments for part in one.parts)
    shards: list[Fragment] = (
        [Shard(*entry) for entry in entries]
        if fs_of(folder).can_map
        else [PackedFile.of(RemoteShard(*entry), settings.cache_dir) for entry in entries]
    )
    description = {"kind": "result", "id": manifest.id, "path": root}
    return FragmentSource(schema_from_bytes(manifest.arrow_schema), shards, description)
