"""A file as a value: its contents, or the way to them. The layout is that of Hugging Face `datasets`."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..errors import ChangedFileError, MissingPackageError, NotTheRowsFault, UnreachableError
from ..fs.errors import reading
from ..fs.paths import fs_of
from ..fs.references import MARK, Reference
from .buffers import from_bytes, make_struct, nulls, spread, validity
from .kinds import FILE_TAG, plain_type

MEDIA_STRUCT = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def with_tags(struct: pa.DataType, tags: dict[bytes, str]) -> pa.DataType:
    first, *others = struct
    return pa.struct([first.with_metadata({**(first.metadata or {}), **tags}), *others])


FILE_TYPE = with_tags(MEDIA_STRUCT, {FILE_TAG: "1"})


def contents_at(path: str) -> bytes:
    """Of a plain path, which says nothing of the file's version."""
    if path.startswith("hf://"):  # As `datasets` streams them. Other addresses in a table are never followed.
        with reading(), fs_of(path).open(path) as file:
            return file.read()
    with open(path, "rb") as file:
        return file.read()


@dataclass
class StoredMedia:
    data: bytes | None
    path: str | None = None
    """A name beside `data`. Without that, a path or a reference."""
    handed_out: object = field(default=None, compare=False, kw_only=True)
    """How it looked when a function was given it, which tells a change without a second decoding."""

    @cached_property
    def reference(self) -> Reference | None:
        return Reference.parse(self.path) if self.data is None and self.path and MARK in self.path else None

    @property
    def name(self) -> str | None:
        return reference.name if (reference := self.reference) else self.path

    def contents(self) -> bytes:
        if self.data is not None:
            return self.data
        return reference.read() if (reference := self.reference) else contents_at(self.path or "")

    def unpinned(self) -> tuple[bytes | None, str | None]:
        """Its bytes and path for code that knows no references. A whole file on a disk stays where it is."""
        if not (reference := self.reference):
            return self.data, self.path
        is_at_path = reference.name == reference.path and fs_of(reference.path).can_map
        return None if is_at_path else reference.read(), reference.name

    @contextlib.contextmanager
    def decoding(self, in_job: bool) -> Iterator[None]:
        """A decoder's error keeps its type, and gains the file's name."""
        try:
            yield
        except (ChangedFileError, MissingPackageError, UnreachableError) as error:
            # A function that catches errors must not store an answer for a file that it never got.
            raise (NotTheRowsFault(error) if in_job else error) from None
        except Exception as error:
            label = reference.label if (reference := self.reference) else self.path
            if label and label not in str(error) and len(error.args) == 1:
                error.args = (f"cannot decode {label}: {error}",)
            raise


class StoredFile(StoredMedia):
    """Reads as its bytes."""

    def open(self, remember: bool) -> bytes:
        data = self.contents()
        self.handed_out = xxhash.xxh3_128_digest(data) if remember else None
        return data

    def is_like(self, given: Any) -> bool:
        return type(given) is bytes and self.handed_out == xxhash.xxh3_128_digest(given)


def bytes_of(media: pa.Array) -> pa.Array:
    return media.flatten()[media.type.get_field_index("bytes")]


def media_in(array: pa.Array) -> list[StoredMedia | None]:
    return [one and StoredMedia(one.get("bytes"), one.get("path")) for one in array.to_pylist()]


def rewritten(model: pa.Array, change: Callable[[StoredMedia], tuple[bytes | None, str | None]]) -> pa.Array:
    """With the bytes and the path that `change` gives for each value that lacks its bytes."""
    if bytes_of(model).null_count == model.null_count:
        return model
    values = [
        None if one is None else (one.data, one.path) if one.data is not None else change(one)
        for one in media_in(model)
    ]
    children = dict(zip(model.type.names, model.flatten(), strict=True))
    for place, name in enumerate(("bytes", "path")):
        if name in children:
            children[name] = _array_of([one and one[place] for one in values], children[name].type)
    return make_struct(model.type, len(model), list(children.values()), validity(model))


def _array_of(values: list[Any], type_: pa.DataType) -> pa.Array:
    """`pa.array` would import pandas."""
    present = [one.encode() if isinstance(one, str) else one for one in values if one is not None]
    if not present:
        return nulls(len(values), type_)
    lengths = np.fromiter(map(len, present), np.int64, len(present))
    array = from_bytes(plain_type(type_), lengths, b"".join(present))
    array = (
        array if len(present) == len(values) else spread(array, np.array([one is not None for one in values]))
    )
    return array if array.type == type_ else array.cast(type_)
