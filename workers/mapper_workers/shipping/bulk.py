"""The memory of large arrays and tensors, reached without a copy of the whole. Shared by packing and hashing."""

import copyreg
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MIN_BULK_BYTES = 64 << 10
PIECE_BYTES = 1 << 20

_PICKLING_HOOKS = ("__reduce__", "__reduce_ex__", "__setstate__")
_PLAIN_KINDS = "biufcmMSUV"


@dataclass(eq=False)
class Elements:
    """An array's bytes in the order that its pickle has them. A piece lasts until the next is asked for."""

    array: Any
    in_native_order: bool = False

    @property
    def nbytes(self) -> int:
        return int(self.array.nbytes)

    @property
    def dtype(self) -> Any:
        own = self.array.dtype
        return own.newbyteorder("=") if self.in_native_order and own.byteorder in "<>" else own

    def __iter__(self) -> Iterator[Any]:
        numpy, own, wanted = sys.modules["numpy"], self.array.dtype, self.dtype
        # As bytes with no meaning, so that the padding of a struct comes along.
        cells = numpy.asarray(self.array).view(f"V{own.itemsize}")
        count = max(PIECE_BYTES // own.itemsize, 1)
        flags = ["external_loop", "buffered"]
        for piece in numpy.nditer(cells.T if cells.flags.fnc else cells, flags, order="C", buffersize=count):
            yield numpy.ascontiguousarray(piece if wanted == own else piece.view(own).astype(wanted)).view(
                "B"
            )


def is_bulky_array(obj: Any) -> bool:
    """A large NumPy array of plain values, which pickles in NumPy's own way."""
    ndarray, kind = getattr(sys.modules.get("numpy"), "ndarray", None), type(obj)
    return (
        ndarray is not None
        and issubclass(kind, ndarray)
        and all(getattr(kind, name) is getattr(ndarray, name) for name in _PICKLING_HOOKS)
        and kind not in copyreg.dispatch_table
        and obj.nbytes >= MIN_BULK_BYTES
        and obj.dtype.kind in _PLAIN_KINDS
        and not obj.dtype.hasobject
    )


def is_copied_to_pickle(array: Any) -> bool:
    """Whether NumPy would pickle a copy of this array, and not a view. Asking it would make that copy."""
    numpy = sys.modules["numpy"]
    if type(array) is not numpy.ndarray:
        return True
    if not array.flags.forc:
        takes_any_axis_order = len(numpy.empty((2, 2, 2)).swapaxes(0, 1).__reduce_ex__(5)) == 2
        axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        if not takes_any_axis_order or not array.transpose(axes).flags.c_contiguous:
            return True
    try:
        pickle.PickleBuffer(array)
    except (ValueError, BufferError):  # Dates and times have no buffer format.
        return True
    return False


def reduction_with_elements(array: Any) -> tuple[Any, ...]:
    """What NumPy reduces such an array to, with `Elements` in place of the copy."""
    if array.dtype.names and not array.flags.forc:  # Some releases leave a struct's padding out of that copy.
        return tuple(array.__reduce_ex__(5))
    build, (_, *arguments), (version, *_) = sys.modules["numpy"].empty(0).__reduce__()
    return (
        build,
        (type(array), *arguments),
        (version, array.shape, array.dtype, array.flags.fnc, Elements(array)),
    )


def bytes_of(tensor: Any) -> Any:
    """Of a contiguous tensor. One that NumPy has seen can never grow again, so a small one is copied."""
    flat = tensor.reshape(-1).view(sys.modules["torch"].uint8)
    return (flat if len(flat) >= MIN_BULK_BYTES else flat.clone()).numpy()
