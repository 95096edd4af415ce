"""Give a layered result plain shards too, for readers that know only Arrow files."""

import dataclasses
import functools

from ..compute.destination import Destination
from ..config import Config
from ..errors import CorruptDataError
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..progress.meter import Meter
from ..results.documents import Manifest, manifest_in
from ..results.folder import Folder
from ..results.health import find_damage, report_damage
from ..results.layout import Layout
from ..sources.results import result_source
from ..values.buffers import make_batch
from ..values.embedding import embedded
from ..warning import warn

NOTICE_BYTES = 256 << 20


def flatten(root: AnyPath) -> None:
    """The layers move out of the folder, and stay for those who are reading them and for later jobs."""
    layout = Layout(root)
    if not layout.layers.exists():
        return
    with writing_to(root), layout.locked(lambda: None):
        folder = Folder(layout, durable=True)
        folder.finish_publishing()
        try:
            if (manifest := manifest_in(layout)) and not manifest.segments:
                _write_shards(manifest, folder)
        finally:
            folder.drop_uncommitted()
        folder.set_layers_aside()


def _write_shards(manifest: Manifest, folder: Folder) -> None:
    layout, config = folder.layout, Config()
    source = result_source(layout.root, manifest, config)
    if source.size > NOTICE_BYTES:
        Meter(manifest.job.name, config.progress).say(
            f"`path` is being used, so writing plain shards in {layout.root}"
        )
    # Or else the damage would get a new, valid checksum.
    if damage := find_damage(layout, manifest.files, layout.manifest, thorough=True):
        report_damage(layout, damage)
        name, problem = next(iter(damage.items()))
        raise CorruptDataError(f"the shard {layout.layers / name} {problem}. Run its job again.")
    layout.staging.mkdir(exist_ok=True)
    segments, done, warn_once = [], 0, functools.cache(warn)
    for segment in manifest.computed:
        with Destination(layout.root, durable=True).writer(segment.start) as writer:
            for batch in source.batches(done, done := done + segment.rows):
                for piece in embedded(make_batch(source.schema, batch.num_rows, batch.columns), warn_once):
                    writer.add(piece)
        plain = {"passed": (), "numbers": None, "given": None, "token": "", "linked": 0}
        segments.append(dataclasses.replace(segment, parts=tuple(writer.parts), durable=True, **plain))  # type: ignore[arg-type]
    folder.add_plain_shards(manifest.model_copy(update={"segments": tuple(segments), "requires": ()}))
