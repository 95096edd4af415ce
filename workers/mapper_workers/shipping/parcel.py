"""The file that carries a payload: pickles, and after them the blocks of memory that workers map and share."""

import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import stored
from .bulk import MIN_BULK_BYTES, Elements, bytes_of, is_bulky_array, is_copied_to_pickle
from .unpack import aligned


class _Call(NamedTuple):
    """Is unpickled as its result."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class Parcel:
    """A pickler's file, which yields its contents in chunks. Until `detach`, blocks are the caller's own memory."""

    def __init__(self) -> None:
        self._notes = b""
        self._pickles: list[bytes] = []
        self._blocks: list[memoryview | Elements] = []
        self._blocks_bytes = 0
        self._places: list[tuple[int, int]] = []
        """The start and the size of each buffer that the pickles ask for."""
        self._offered: dict[int, tuple[pickle.PickleBuffer, tuple[int, int]]] = {}
        self._arrow_places: dict[tuple[int, int], tuple[int, int]] = {}
        self._storages: dict[int, tuple[_Call, Any]] = {}

    def write(self, data: Any) -> None:
        self._pickles.append(bytes(data.raw() if isinstance(data, pickle.PickleBuffer) else data))

    def stays_in_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        """A pickler's `buffer_callback`. The buffers of other classes stay, since they may count on a bytearray."""
        if offer := self._offered.pop(id(buffer), None):
            self._places.append(offer[1])
        return not offer

    def seal(self, notes: dict[str, Any]) -> None:
        layout = {"pickles_bytes": sum(map(len, self._pickles)), "buffers": self._places}
        self._notes = pickle.dumps(notes | layout)
        self._storages.clear()

    def __iter__(self) -> Iterator[Any]:
        yield self._notes
        yield from self._pickles
        position = len(self._notes) + sum(map(len, self._pickles))
        for block in self._blocks:
            yield bytes(aligned(position) - position)
            yield from block if isinstance(block, Elements) else [block]
            position = aligned(position) + block.nbytes

    def detach(self) -> None:
        """Copy the blocks, which their owner may change before they are stored."""
        if self._blocks:
            self._notes, self._pickles, self._blocks = b"", list(map(bytes, self)), []

    def reduction_of(self, obj: Any) -> tuple[Any, ...] | None:
        """For an object that owns memory which workers can share."""
        if is_bulky_array(obj):
            return self._reduce_array(obj)
        match type(obj).__module__, type(obj).__name__:
            case "pyarrow.lib", "Buffer" if obj.size >= MIN_BULK_BYTES and obj.is_cpu:
                return self._reduce_arrow_buffer(obj)
            case "torch.storage", "TypedStorage":
                return self._reduce_storage(obj._untyped_storage, obj.dtype)
            case "torch.storage", "UntypedStorage":  # torch rebuilds every tensor from a typed one.
                return self._reduce_storage(obj, sys.modules["torch"].uint8)
        return None

    def _reduce_array(self, array: Any) -> tuple[Any, ...]:
        if not is_copied_to_pickle(array):
            build, (buffer, *arguments) = array.__reduce_ex__(5)
            return build, (self._offer(buffer, self._add(buffer.raw())), *arguments)
        # As NumPy would unpickle it: writable, dense, and in this machine's byte order.
        numpy, elements = sys.modules["numpy"], Elements(array, in_native_order=True)
        buffer = self._offer(pickle.PickleBuffer(bytearray()), self._add(elements))
        # Straight on the mapping, a `memmap` would look to joblib as if it had a file to open again.
        data, order = _Call(numpy.frombuffer, (buffer, "B")), "F" if array.flags.fnc else "C"
        return numpy.ndarray.__new__, (type(array), array.shape, elements.dtype, data, 0, None, order)

    def _reduce_arrow_buffer(self, data: Any) -> tuple[Any, ...]:
        # Each slice of an array has the whole of its buffers.
        buffer, key = pickle.PickleBuffer(data), (data.address, data.size)
        if key not in self._arrow_places:
            self._arrow_places[key] = self._add(buffer.raw())
        return sys.modules["pyarrow"].py_buffer, (self._offer(buffer, self._arrow_places[key]),)

    def _reduce_storage(self, storage: Any, dtype: Any) -> tuple[Any, ...] | None:
        if storage.device.type != "cpu":
            return None
        if storage._cdata not in self._storages:  # Once for all its views, which so go on sharing it.
            torch = sys.modules["torch"]
            data = memoryview(bytes_of(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)))
            buffer = pickle.PickleBuffer(data)
            if data.nbytes >= MIN_BULK_BYTES:
                self._offer(buffer, self._add(data))
            self._storages[storage._cdata] = _Call(stored.untyped_storage, (buffer,)), storage
        return stored.typed_storage, (self._storages[storage._cdata][0], dtype)

    def _add(self, block: memoryview | Elements) -> tuple[int, int]:
        self._blocks.append(block)
        start = aligned(self._blocks_bytes)
        self._blocks_bytes = start + block.nbytes
        return start, block.nbytes

    def _offer(self, buffer: pickle.PickleBuffer, place: tuple[int, int]) -> pickle.PickleBuffer:
        self._offered[id(buffer)] = buffer, place
        return buffer
