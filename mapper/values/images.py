"""PIL images as Arrow columns, in the layout that Hugging Face `datasets` uses."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import xxhash

from ..extras import needed
from .kinds import IMAGE_TAG, MODE_TAG
from .media import MEDIA_STRUCT, StoredMedia, contents_at, with_tags

_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
_TIFF_MODES = ("CMYK", "F", "I", "I;16B", "LAB", "PA")
MODES = (*_PNG_MODES, *_TIFF_MODES, "HSV", "I;16L", "I;16N", "La", "RGBa", "RGBX", "YCbCr")
_FIRST_TO_LEND = 12
"""Pillow 11.2 can export an image to Arrow, but then never frees it."""
_BLOCK_PIXELS = 4 << 20
_EXIF_ORIENTATION = 0x0112
_UNTURNED = re.compile(r"exif-orientation-([1-8])")
"""In place of a path: a function returned these pixels with this orientation, and they come back so."""
_ORIGIN = "_mapper_origin"


def tagged(struct: pa.DataType, mode: str | None = None) -> pa.DataType:
    return with_tags(struct, {IMAGE_TAG: "1", **({MODE_TAG: mode} if mode else {})})


def mode_of(type_: pa.DataType) -> str | None:
    return type_.field(0).metadata.get(MODE_TAG, b"").decode() or None


IMAGE_TYPE = tagged(MEDIA_STRUCT)


def _pillow() -> Any:
    return needed("PIL.Image", "an image column")


@dataclass
class StoredImage(StoredMedia):
    mode: str | None = None
    """That in which it is read; or, on its way to being stored, that which it had."""

    def open(self, remember: bool = False) -> Any:
        is_at_path = self.data is None and not self.reference and "://" not in (self.path or "")
        image = _pillow().open(self.path or "" if is_at_path else io.BytesIO(self.contents()))
        image.load()
        if unturned := self.data is not None and _UNTURNED.fullmatch(self.path or ""):
            (exif := image.getexif())[_EXIF_ORIENTATION] = int(unturned[1])
            image.info["exif"] = exif.tobytes()
        elif _orientation(image) != 1:
            from PIL import ImageOps

            image = ImageOps.exif_transpose(image)
        is_converted = self.mode not in (None, image.mode)
        image = image.convert(self.mode) if is_converted else image
        image.filename = "" if unturned else self.name or ""
        if remember:
            self.handed_out = appearance(image)
            setattr(image, _ORIGIN, None if is_converted else self)
        return image


def is_image(kind: type) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(kind, module.Image)


def from_pixels(array: Any) -> Any:
    is_exact = array.dtype.name in ("bool", "uint8", "uint16", "int32", "float32")
    with contextlib.suppress(TypeError):
        if is_exact and array.ndim > 1:
            return _pillow().fromarray(array)
    raise ValueError(
        f"no image holds {array.dtype} in the shape {array.shape}; give uint8, with the channels last"
    )


def store(image: Any) -> StoredImage:
    """As its own file's bytes if it is unchanged. Raises `ValueError` if it would not come back the same."""
    with contextlib.suppress(OSError):
        if _ORIGIN not in vars(image):
            if found := _as_its_file(image):
                return found
        elif (origin := vars(image)[_ORIGIN]) and origin.handed_out == appearance(image):
            return StoredImage(None if origin.reference else origin.contents(), origin.path, image.mode)
    if getattr(image, "is_animated", False) and image.format != "MPO":
        raise ValueError("the image has several frames; return image.copy() for one, or the file's bytes")
    if image.mode not in (*_PNG_MODES, *_TIFF_MODES):
        raise ValueError(f"no lossless format keeps mode {image.mode!r}; convert the image to 'RGB'")
    buffer = io.BytesIO()
    if image.mode in _PNG_MODES:
        _with_full_palette(image).save(buffer, "PNG", compress_level=1)
    else:
        image.copy().save(buffer, "TIFF")  # The copy drops a TIFF's own tags, such as its orientation.
    return _unturned(buffer.getvalue(), image)


def _as_its_file(image: Any) -> StoredImage | None:
    file, name = getattr(image, "fp", None), getattr(image, "filename", "")
    if file is not None and not getattr(file, "closed", False):
        position = file.tell()
        file.seek(0)
        data = file.read()
        file.seek(position)
    elif name:
        data = contents_at(name)
    else:
        return None
    again = _pillow().open(io.BytesIO(data))
    if (again.mode, again.size) != (image.mode, image.size) or image.tell():
        return None
    again.load()  # A damaged file must fail this row, and not a later reader.
    is_decoded = vars(image).get("_im", vars(image).get("im")) is not None
    return None if is_decoded and appearance(again) != appearance(image) else _unturned(data, again)


def _orientation(image: Any) -> int:
    found = image.getexif().get(_EXIF_ORIENTATION, 1)
    return int(found) if found in range(1, 9) else 1


def _unturned(data: bytes, image: Any) -> StoredImage:
    orientation = _orientation(image)
    return StoredImage(data, f"exif-orientation-{orientation}" if orientation != 1 else None, image.mode)


def _with_full_palette(image: Any) -> Any:
    """PNG gives a pixel only as many bits as its palette needs."""
    if image.mode != "P" or not image.width * image.height:
        return image
    mode = image.palette.mode if image.palette and image.palette.mode == "RGBA" else "RGB"
    colours = image.getpalette(mode) or []
    if (missing := image.getextrema()[1] + 1 - len(colours) // len(mode)) > 0:
        image = image.copy()
        image.putpalette(colours + [0, 0, 0, 255][: len(mode)] * missing, mode)
    return image


def _memory(image: Any) -> Any:
    """To pack RGB takes a quarter as long as to decode a JPEG. Pillow can lend what lies in one block."""
    image.load()
    is_recent = int(sys.modules["PIL"].__version__.partition(".")[0]) >= _FIRST_TO_LEND
    can_lend = is_recent and image.mode == "RGB" and not image.readonly
    if can_lend and 0 < image.width * image.height <= _BLOCK_PIXELS:
        with contextlib.suppress(ValueError):
            return pa.array(image).buffers()[-1]
    return image.tobytes()


def appearance(image: Any) -> tuple[Any, ...]:
    pixels = xxhash.xxh3_128_digest(_memory(image))
    return (
        image.mode,
        image.size,
        image.getpalette(),
        image.info.get("transparency"),
        _orientation(image),
        pixels,
    )
