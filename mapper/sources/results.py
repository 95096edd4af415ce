"""Open a finished result. This reads its manifest and nothing else."""

from typing import Any

import pyarrow as pa

from ..errors import CorruptDataError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..results.documents import Group, Layers, Manifest, manifest_in
from ..results.layout import MANIFEST_NAME, WORK_NAME, Layout
from ..values.kinds import schema_from_bytes
from .fragment import Fragment
from .fragments import FragmentSource
from .options import LoadSettings
from .packed import PackedFile
from .shards import RemoteShard, Shard, layer_source, numbers_source
from .source import Source
from .views.beside import Beside
from .views.columns import Described
from .views.rows import Picked


def is_result(folder: AnyPath) -> bool:
    return (folder / MANIFEST_NAME).exists() or (folder / WORK_NAME).is_dir()


def finished_manifest(folder: AnyPath) -> Manifest:
    manifest = manifest_in(Layout(folder))
    if manifest is None:
        raise CorruptDataError(
            f"{folder} holds an unfinished job. Run the same call again, or `mapper resume`, to finish it. "
            "load(..., partial=True) gives the rows that it has."
        )
    return manifest


def result_source(
    folder: AnyPath, manifest: Manifest, settings: LoadSettings, *, prefers_layers: bool = False
) -> Source:
    """A result whose `path` has been used has both layers and plain shards."""
    root, schema = str(folder), schema_from_bytes(manifest.arrow_schema)
    description = {"kind": "result", "id": manifest.id, "path": root}
    if manifest.layers and (prefers_layers or not manifest.segments):
        return _layered(Layout(folder).layers, manifest.layers, schema, description)
    entries = ((root, part.path, part.rows, part.size) for one in manifest.segments for part in one.parts)
    shards: list[Fragment] = (
        [Shard(*entry) for entry in entries]
        if fs_of(folder).can_map
        else [PackedFile.of(RemoteShard(*entry), settings.cache_dir) for entry in entries]
    )
    return FragmentSource(schema, shards, description)


def _layered(folder: AnyPath, layers: Layers, schema: pa.Schema, description: dict[str, Any]) -> Source:
    def opened(group: Group) -> Source:
        own = pa.schema([schema.field(name) for name, _ in group.columns])
        rows = layer_source(
            ((f"{folder}/{part.path}", part) for part in group.parts), own, dict(group.columns)
        )
        numbers = group.numbers
        return Picked(rows, numbers_source(f"{folder}/{numbers.path}", numbers)) if numbers else rows

    beside = Beside(schema, list(map(opened, layers.groups)))
    return Described(beside, description, beside.paths())
