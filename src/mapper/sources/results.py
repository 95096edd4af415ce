"""Open a finished result. This reads its manifest and nothing else."""

from __future__ import annotations

from pathlib import Path

from ..errors import CorruptDataError
from ..store.documents import Manifest, read_document
from ..store.layout import Layout
from ..values.kinds import schema_from_bytes
from .fragments import FragmentSource
from .shards import Shard
from .source import Source


def is_result(folder: Path) -> bool:
    layout = Layout(folder)
    return layout.manifest.exists() or layout.work.is_dir()


def finished_manifest(folder: Path) -> Manifest:
    manifest = read_document(Manifest, Layout(folder).manifest)
    if manifest is None:
        raise CorruptDataError(
            f"{folder} holds an unfinished job. Run the same call again, or `mapper resume`, to finish it."
        )
    return manifest


def result_source(folder: Path, manifest: Manifest) -> Source:
    root = str(folder)
    shards = [Shard(root, part.path, part.rows, part.size) for one in manifest.segments for part in one.parts]
    description = {"kind": "result", "id": manifest.id, "path": root}
    return FragmentSource(schema_from_bytes(manifest.arrow_schema), shards, description)
