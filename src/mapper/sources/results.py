"""Open a finished result. This reads its manifest and nothing else."""

from __future__ import annotations

from ..errors import CorruptDataError
from ..storage.paths import AnyPath, is_remote
from ..store.documents import Manifest, read_document
from ..store.layout import Layout
from ..values.kinds import schema_from_bytes
from .fragment import Fragment
from .fragments import FragmentSource
from .packed import PackedFile
from .settings import LoadSettings
from .shards import RemoteShard, Shard
from .source import Source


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
        [PackedFile.of(RemoteShard(*entry), settings.cache_dir) for entry in entries]
        if is_remote(folder)
        else [Shard(*entry) for entry in entries]
    )
    description = {"kind": "result", "id": manifest.id, "path": root}
    return FragmentSource(schema_from_bytes(manifest.arrow_schema), shards, description)
