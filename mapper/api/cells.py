"""Values and types in a few characters, for people to look at."""

import html
import os
import reprlib
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..messages import printable
from ..values import tensors
from ..values.audio import StoredAudio
from ..values.decode import decode
from ..values.features import ClassLabel, has_feature, own_feature
from ..values.images import StoredImage
from ..values.json_values import StoredJson
from ..values.kinds import ARRAY, AUDIO, FILE, JSON, LIST, MEDIA, STRUCT, is_their_audio, item_field, kind_of
from ..values.media import StoredFile, StoredMedia

MAX_CELL_CHARS = 40
MAX_ERROR_CHARS = 160
MEDIA_IN_A_CELL = 4


class Cell(NamedTuple):
    text: str
    """Printable."""
    media: tuple[StoredImage | StoredAudio, ...] = ()

    def html(self) -> str:
        return " ".join(map(_drawn, self.media)) or html.escape(self.text)


def _drawn(value: StoredImage | StoredAudio) -> str:
    from .media_html import media_html

    try:
        return media_html(value)
    except Exception as error:  # A damaged file is just what its owner is looking for.
        return html.escape(cell_text(str(error), MAX_ERROR_CHARS))


class _Name(str):
    __slots__ = ()


class _Brief(reprlib.Repr):
    def __init__(self, limit: int) -> None:
        super().__init__()
        self.maxstring = self.maxother = limit
        self.maxlevel = 3

    def repr_ndarray(self, array: Any, level: int) -> str:
        return f"{array.dtype}{list(np.shape(array))}"

    def repr_StoredImage(self, value: StoredMedia, level: int) -> str:
        kind = "image" if isinstance(value, StoredImage) else "audio"
        if isinstance(value, StoredFile) or (value.data and not (value.path and "." in value.path)):
            size = reference.size if (reference := value.reference) else len(value.data or b"")
            return f"{kind} of " * (not isinstance(value, StoredFile)) + f"{size:,} bytes"
        return f"{kind} {os.path.basename(value.name or '')!r}"

    repr_StoredAudio = repr_TheirAudio = repr_StoredFile = repr_StoredImage

    def repr__Name(self, name: str, level: int) -> str:
        return name

    def repr_StoredJson(self, value: StoredJson, level: int) -> str:
        return value.text[: 2 * MAX_CELL_CHARS]

    def repr_bytes(self, data: bytes, level: int) -> str:
        return repr(data[:MAX_CELL_CHARS])


def describe_type(type_: pa.DataType) -> str:
    kind = kind_of(type_)
    if kind == ARRAY:
        shape = tensors.fixed_shape_of(type_) or ["?"] * tensors.rank_of(type_)
        return f"array<{tensors.dtype_name_of(type_)}, {' x '.join(map(str, shape))}>"
    if kind == LIST and (pa.types.is_list(type_) or pa.types.is_large_list(type_)):
        return f"list<{describe_type(item_field(type_).type)}>"
    if is_their_audio(type_):
        return AUDIO
    if kind == STRUCT:
        return f"struct<{', '.join(f'{field.name}: {describe_type(field.type)}' for field in type_)}>"
    return "bytes" if kind == FILE else kind if kind in (*MEDIA, JSON) else str(type_)


def cells_of(batches: list[pa.RecordBatch], field: pa.Field, limit: int = MAX_CELL_CHARS) -> list[Cell]:
    brief = _Brief(limit)
    try:
        values = [value for batch in batches for value in decode(batch[field.name], field.type, "python")]
    except (ValueError, OverflowError, pa.ArrowException):  # Python has no value for it.
        return [Cell("?")] * sum(batch.num_rows for batch in batches)
    return [
        Cell(
            cell_text(brief.repr(_with_names(value, field)), limit),
            tuple(islice(_media_in(value), MEDIA_IN_A_CELL)),
        )
        for value in values
    ]


def _with_names(value: Any, field: pa.Field) -> Any:
    if (
        isinstance(label := own_feature(field), ClassLabel)
        and value is not None
        and 0 <= value < len(label.names)
    ):
        return _Name(label.names[value])
    if isinstance(value, list) and kind_of(field.type) == LIST and has_feature(field):
        return [_with_names(item, item_field(field.type)) for item in value[:MAX_CELL_CHARS]]
    if isinstance(value, dict) and kind_of(field.type) == STRUCT:
        return {child.name: _with_names(value[child.name], child) for child in field.type}
    return value


def _media_in(value: Any) -> Iterator[StoredImage | StoredAudio]:
    if isinstance(value, StoredImage | StoredAudio):
        yield value
    elif isinstance(value, list | dict):
        for item in islice(value.values() if isinstance(value, dict) else value, MAX_CELL_CHARS):
            yield from _media_in(item)


def cell_text(text: str, limit: int = MAX_CELL_CHARS) -> str:
    text = printable(text)
    return text if len(text) <= limit else text[: limit - 3] + "..."
