"""Thumbnails and audio players. Each is encoded anew, so that no byte of a user's file reaches the page."""

import base64
import html
import io
from typing import Any

import numpy as np

from ..messages import printable
from ..values import sound
from ..values.audio import StoredAudio
from ..values.images import StoredImage

THUMBNAIL_PIXELS = 128
PLAYED_SECONDS = 30
PLAYED_RATE = 24_000


def media_html(value: StoredImage | StoredAudio) -> str:
    """Raises for a file that cannot be read."""
    title = html.escape(printable(value.name or ""))
    with value.decoding(in_job=False):
        if isinstance(value, StoredImage):
            return f'<img src="{_data_uri(*_thumbnail(value.open()))}" title="{title}">'
        return f'<audio controls src="{_data_uri("audio/mpeg", _excerpt(value))}" title="{title}"></audio>'


def _data_uri(mime_type: str, data: bytes) -> str:
    return f"data:{mime_type};base64,{base64.b64encode(data).decode()}"


def _thumbnail(image: Any) -> tuple[str, bytes]:
    if image.mode.startswith(("I", "F")):  # Such as a depth map, which 8 bits would clip to white.
        low, high = (image := image.convert("F")).getextrema()
        image = image.point(lambda level: (level - low) * (255 / (high - low or 1)))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.info.clear()
    image.save(buffer := io.BytesIO(), format := "PNG" if image.mode == "RGBA" else "JPEG")
    return f"image/{format.lower()}", buffer.getvalue()


def _excerpt(value: StoredAudio) -> bytes:
    channels, rate = sound.decode(value.contents(), PLAYED_SECONDS)
    samples = sound.resampled(np.nan_to_num(channels.mean(axis=0)), rate, PLAYED_RATE)
    return sound.encode(samples.clip(-1, 1), PLAYED_RATE, "MP3", None)
