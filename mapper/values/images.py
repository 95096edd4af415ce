"""PIL images as Arrow columns, in the layout that Hugging Face `datasets` uses."""

import io
import sys
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from .kinds import IMAGE_TAG

_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_TIFF_MODES = {"CMYK", "F", "I", "I;16B", "LAB", "PA"}
_EXIF_ORIENTATION = 0x0112


def tagged(struct: pa.DataType) -> pa.DataType:
    first, *others = struct
    return pa.struct([first.with_metadata({**(first.metadata or {}), IMAGE_TAG: "1"}), *others])


IMAGE_TYPE = tagged(pa.struct([("bytes", pa.binary()), ("path", pa.string())]))


@dataclass
class StoredImage:
    """An image file's contents, or only its path."""

    data: bytes | None
    path: str | None = None

    def open(self) -> Any:
        try:
            from PIL import Image, ImageOps
        except ImportError as error:
            raise ImportError("reading an image column needs Pillow: pip install pillow") from error
        image = Image.open(self.path or "" if self.data is None else io.BytesIO(self.data))
        image.load()
        if image.getexif().get(_EXIF_ORIENTATION, 1) != 1:
            return ImageOps.exif_transpose(image)
        return image


def is_image(kind: type) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(kind, module.Image)


def store(image: Any) -> StoredImage:
    """Losslessly. Raises `ValueError` for an image that would not come back the same."""
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError("the image has several frames; return image.copy() for one, or the file's bytes")
    if image.mode not in _PNG_MODES | _TIFF_MODES:
        raise ValueError(f"no lossless format keeps mode {image.mode!r}; convert the image to 'RGB'")
    buffer = io.BytesIO()
    if image.mode in _PNG_MODES:
        image.save(buffer, "PNG", compress_level=1)
    else:
        image.copy().save(buffer, "TIFF")  # The copy drops a TIFF's own tags, such as its orientation.
    return StoredImage(buffer.getvalue())


def appearance(image: Any) -> tuple[Any, ...]:
    return image.mode, image.size, image.getpalette(), image.tobytes()
