"""Copies at the border with the user's code, which may change what it was given or has returned."""

import operator
import sys
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from . import audio, images, tensors
from .json_values import StoredJson
from .media import StoredFile, StoredMedia

SMALL_ATOMS = frozenset({type(None), bool, int, float})
_ATOMS = SMALL_ATOMS | {str, bytes}
BOXED_BYTES = 40
"""Roughly what one small Python object costs, with the pointer to it."""
_ONE_HOLDER = 2
"""What `sys.getrefcount` says of an item or attribute that has just been fetched, if nothing else holds it."""


def thaw(value: Any, format: str, remember: bool = False) -> Any:
    """A decoded value as the user gets it: writable, and sharing nothing that can change.

    `remember` is for a job's function: `is_unchanged` and `snapshot` then need not decode media again.
    """
    kind = type(value)
    if kind is list:
        is_flat = _ATOMS.issuperset(map(type, value))
        return value[:] if is_flat else [thaw(item, format, remember) for item in value]
    if kind is dict:
        return {key: thaw(item, format, remember) for key, item in value.items()}
    if kind is tuple:
        return tuple(thaw(item, format, remember) for item in value)
    if kind is StoredJson:
        return value.decoded()
    if isinstance(value, StoredMedia):
        with value.decoding(in_job=remember):
            return _open(value, format, remember)
    if format == "torch" and isinstance(value, np.ndarray | np.generic):
        return tensors.to_torch(np.array(value)) if value.dtype.kind in "biufc" else value.tolist()
    return value.copy() if kind is np.ndarray else value


def _open(value: Any, format: str, remember: bool) -> Any:
    if isinstance(value, audio.StoredAudio):
        return value.open(format, remember)
    if isinstance(value, StoredFile) or format == "python":
        return value.open(remember)
    pixels = _pixels(np.array(value.open()), format)
    value.handed_out = _looks(pixels) if remember else None
    return pixels


def _pixels(pixels: Any, format: str) -> Any:
    if format == "numpy":
        return pixels
    return tensors.to_torch(np.atleast_3d(pixels)).permute(2, 0, 1)  # Channels first, as torch has them.


def _looks(image: Any) -> object:
    if images.is_image(type(image)):
        return images.appearance(image)
    pixels = tensors.as_numpy(image)
    return type(pixels) is np.ndarray and (
        pixels.dtype,
        pixels.shape,
        xxhash.xxh3_128_digest(pixels.tobytes()),
    )


def is_unchanged(original: Any, given: Any, format: str) -> bool:
    """Whether `given`, thawed from `original`, is still the same. Stricter than `==`: 1 is not True."""
    if original is given:
        return True
    kind = type(original)
    if kind in (list, tuple):
        if type(given) is not kind or len(given) != len(original):
            return False
        return all(map(operator.is_, original, given)) or all(
            is_unchanged(old, new, format) for old, new in zip(original, given, strict=True)
        )
    if kind is dict:
        same_keys = type(given) is dict and list(given) == list(original)
        return same_keys and is_unchanged([*original.values()], [*given.values()], format)
    if kind is images.StoredImage:
        return (original.handed_out or _looks(thaw(original, format))) == _looks(given)
    if isinstance(original, StoredJson | StoredFile | audio.StoredAudio):
        return bool(original.is_like(given))
    if isinstance(original, np.ndarray | np.generic):
        if format == "torch" and original.dtype.kind not in "biufc":
            return bool(original.tolist() == given)
        return _same_array(np.asarray(original), tensors.as_numpy(given))
    return False


def _same_array(original: Any, given: Any) -> bool:
    if type(given) is not np.ndarray or (given.dtype, given.shape) != (original.dtype, original.shape):
        return False
    if original.dtype.kind == "O":
        return all(map(operator.is_, original.flat, given.flat))
    if original.itemsize not in (1, 2, 4, 8):
        return bool(original.tobytes() == given.tobytes())
    bits = f"u{original.itemsize}"  # By bits, so that NaN equals itself.
    return np.array_equal(original.view(bits), given.view(bits))


def snapshot(holder: dict[Any, Any] | list[Any], key: Any) -> int:
    """Make `holder[key]` a value that stays as it is now. Returns about how many bytes it holds.

    A function may fill the same buffer for every row, and rows are converted only later, together.
    Containers are copied from the outside in, so an array that the function has let go of is by then held
    here alone, and need not be copied. What cannot be copied is left for `encode` to refuse.
    """
    items: Any = holder
    is_shared = sys.getrefcount(items[key]) > _ONE_HOLDER
    value = items[key]
    kind = type(value)
    if kind in SMALL_ATOMS:
        return BOXED_BYTES
    if isinstance(value, str | bytes):
        return BOXED_BYTES + len(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        if is_shared or not _has_own_memory(value):
            items[key] = value.copy()
        return 4 * BOXED_BYTES + value.nbytes
    if isinstance(value, list | tuple):
        own, is_tuple = list(value), isinstance(value, tuple)
        items[key] = value = own
        size = _snapshot_items(own, range(len(own)), own)
        items[key] = tuple(own) if is_tuple else own
        return size
    if kind is audio.Clip:
        items[key] = value = audio.store(value)
    if isinstance(value, StoredMedia):
        return len(value.data or b"") + BOXED_BYTES
    if isinstance(value, Mapping):
        items[key] = value = dict(zip(value, value.values(), strict=True))
        return _snapshot_items(value, value, value.values()) + BOXED_BYTES * len(value)
    try:
        if images.is_image(kind):
            items[key] = stored = images.store(value)
            return len(stored.data or b"")
        plainer: Any = tensors.torch_to_numpy(value) if tensors.is_torch_tensor(kind) else None
    except (ValueError, TypeError, RuntimeError, OSError):
        return BOXED_BYTES
    if isinstance(value, np.ndarray):
        plainer = value.tolist()
    elif isinstance(value, bytearray | memoryview):
        plainer = bytes(value)
    elif isinstance(value, Sequence):
        plainer = list(value)
    elif plainer is None:
        return getattr(value, "nbytes", 0) + BOXED_BYTES
    items[key] = plainer
    return snapshot(items, key)


def _snapshot_items(holder: dict[Any, Any] | list[Any], keys: Iterable[Any], values: Collection[Any]) -> int:
    kinds = set(map(type, values))
    size = BOXED_BYTES * (len(values) + 1)
    if kinds <= SMALL_ATOMS:
        return size
    return size + sum(map(len, values) if kinds == {str} else [snapshot(holder, key) for key in keys])


def _has_own_memory(array: Any) -> bool:
    """Whether this array is the only way to its elements, and keeps nothing else alive."""
    if type(array) is not np.ndarray or weakref.getweakrefcount(array):
        return False
    if array.base is None:
        return bool(array.flags.owndata)
    is_only_view = sys.getrefcount(array.base) == _ONE_HOLDER and type(array.base) is np.ndarray
    return is_only_view and array.nbytes == array.base.nbytes and _has_own_memory(array.base)
