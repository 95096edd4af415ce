"""Small images, clips and tars, whose contents tell which one they are."""

import io
import tarfile
import warnings
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image


def _written(path, data):
    if path is None:
        return data
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)
    return Path(path)


def picture(path=None, width=1, format="PNG"):
    """Its bytes, or the path that they were written to."""
    Image.new("RGB", (width, 2), (width % 256, 0, 0)).save(buffer := io.BytesIO(), format)
    return _written(path, buffer.getvalue())


def pictures(folder, *names):
    """The first is 1 pixel wide, the next 2."""
    for width, name in enumerate(names, 1):
        picture(Path(folder, name), width)
    return folder


def tone(frames, rate=8000, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(frames) / rate)).astype(np.float32)


def clip(path=None, samples=None, rate=8000, format="WAV", subtype=None):
    soundfile.write(
        buffer := io.BytesIO(), tone(800) if samples is None else samples, rate, subtype, format=format
    )
    return _written(path, buffer.getvalue())


def tar(path, members, mode="w"):
    """`members` are pairs of a name, or a `TarInfo`, and bytes."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in members:
            info = name if isinstance(name, tarfile.TarInfo) else tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return _written(path, buffer.getvalue())


def widths(dataset, name="image"):
    return [one and one.width for one in dataset[name]]


def heard(call, *arguments, **options):
    """What the call returns, and all that it warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return call(*arguments, **options), " ".join(str(one.message) for one in caught)
