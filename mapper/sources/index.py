"""The rows that a listing of files makes. They lie in the cache, and hold a reference to each file."""

from collections.abc import Sequence

from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..fs.references import Reference
from ..stored import stored
from ..values.buffers import list_parts
from ..values.kinds import LIST, has_media, kind_of
from .formats import files, media, metadata
from .loose import Loose
from .memory import Kept, keep
from .names import FILES
from .options import LoadSettings
from .source import Source
from .views.beside import set_beside


@stored
class Index(Kept):
    _is_wanted = True
    """False once its files' column has been pruned away."""

    def pruned(self, names: Sequence[str]) -> Source:
        view = super().pruned(names)
        if isinstance(view, Index) and self._media_name not in names:
            view._is_wanted = False
        return view

    @property
    def _media_name(self) -> str:
        return str(next(field.name for field in self.schema if has_media(field.type)))

    def check(self) -> None:
        """In a store that would take a request a file, so there a change shows only when the file is read."""
        super().check()
        for batch in self.batches(0, self.rows if self._is_wanted else 0):
            column = batch[self._media_name]
            column = list_parts(column)[1] if kind_of(column.type) == LIST else column
            for reference in map(Reference.parse, filter(None, column.flatten()[1].to_pylist())):
                if not fs_of(reference.path).can_map:
                    return
                reference.check()


def open_loose(loose: Loose, settings: LoadSettings) -> Source:
    schema, batches = files.rows_of(loose) if loose.kind == FILES else media.rows_of(loose)
    return Index(*keep(schema, batches, settings.cache_dir))


def with_media(table: Source, paths: Sequence[AnyPath], wanted: str | None, settings: LoadSettings) -> Source:
    """`table` is of these metadata files, end to end. It stays as it is if it names no image and no audio."""
    indexes = [Index(*keep(*rows, settings.cache_dir)) for rows in metadata.media_of(table, paths, wanted)]
    return set_beside([table, *indexes])
