"""Open a finished result. This reads its manifest and nothing else."""

from ..errors import CorruptDataError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..results.documents import Manifest, read_document
from ..results.layout import MANIFEST_NAME, WORK_NAME
from ..values.kinds import schema_from_bytes
from .fragment import Fragment
from .fragments import FragmentSource
from .options import LoadSettings
from .packed import PackedFile
from .shards import RemoteShard, Shard
from .source import Source


def is_result(folder: AnyPath) -> bool:
    return (folder / MANIFEST_NAME).exists() or (folder / WORK_NAME).is_dir()


def finished_manifest(folder: AnyPath) -> Manifest:
    manifest = read_document(Manifest, folder / MANIFEST_NAME)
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
