"""For each Arrow type, which buffers hold an array's rows, and how their pieces make a new one."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from ...values.kinds import extension_name, is_view
from .pieces import Bits, BlockEntry, Fetch, Offsets, Stored, TablePlan, Unfit
from .routes import Indices

MAX_DICTIONARY_BYTES = 1 << 20


class Node(ABC):
    """Reads the arrays of one type."""

    def __init__(self, type_: pa.DataType) -> None:
        self.type = type_

    @abstractmethod
    def enter(self, block: BlockEntry, array: pa.Array) -> None: ...

    @abstractmethod
    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array: ...


def node_for(type_: pa.DataType, slots: TablePlan) -> Node:
    if extension_name(type_):
        return _ExtensionNode(type_, node_for(type_.storage_type, slots))
    if types.is_dictionary(type_):
        return _DictionaryNode(type_, node_for(type_.index_type, slots))
    if types.is_null(type_):
        return _NullNode(type_)
    for kind, tests in _KINDS:
        if any(test(type_) for test in tests):
            return kind(type_, slots)
    raise Unfit


def _total(starts: Indices, counts: Indices | None) -> int:
    return len(starts) if counts is None else int(np.add.reduce(counts))


class _NullNode(Node):
    def enter(self, block: BlockEntry, array: pa.Array) -> None:
        pass

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        return pa.nulls(_total(starts, counts))


class _ExtensionNode(Node):
    def __init__(self, type_: pa.DataType, storage: Node) -> None:
        super().__init__(type_)
        self._storage = storage

    def enter(self, block: BlockEntry, array: pa.Array) -> None:
        self._storage.enter(block, array.storage)

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        return self.type.wrap_array(self._storage.read(fetch, starts, counts))


class _DictionaryNode(Node):
    """For one small dictionary that all the blocks share."""

    def __init__(self, type_: pa.DataType, indices: Node) -> None:
        super().__init__(type_)
        self._indices = indices
        self._dictionary: pa.Array = None

    def enter(self, block: BlockEntry, array: pa.Array) -> None:
        if self._dictionary is None and array.dictionary.get_total_buffer_size() <= MAX_DICTIONARY_BYTES:
            if array.type.value_type.num_fields or is_view(array.type.value_type):
                raise Unfit  # A copy of these may still point into the mapping.
            self._dictionary = pa.concat_arrays([array.dictionary])
        if self._dictionary is None or not _same_bytes(self._dictionary, array.dictionary):
            raise Unfit
        self._indices.enter(block, array.indices)

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        indices = self._indices.read(fetch, starts, counts)
        return pa.DictionaryArray.from_arrays(indices, self._dictionary, ordered=self.type.ordered)


def _same_bytes(first: pa.Array, second: pa.Array) -> bool:
    """To Arrow, 0.0 equals -0.0."""
    if types.is_floating(first.type):
        first, second = (one.view(pa.binary(one.type.byte_width)) for one in (first, second))
    return bool(first.equals(second))


class _NullableNode(Node):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_)
        self._validity = Bits(slots)
        self._has_nulls = False

    def enter(self, block: BlockEntry, array: pa.Array) -> None:
        if array.offset:
            raise Unfit
        buffers = array.buffers()
        if array.null_count:
            self._validity.enter(block, buffers[0])
            self._has_nulls = True
        self._enter(block, array, buffers)

    @abstractmethod
    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None: ...

    def _array(
        self,
        fetch: Fetch,
        starts: Indices,
        counts: Indices | None,
        buffers: list[pa.Buffer],
        children: list[pa.Array] | None = None,
    ) -> pa.Array:
        valid = self._validity.bitmap(fetch, starts, counts) if self._has_nulls else None
        return pa.Array.from_buffers(self.type, _total(starts, counts), [valid, *buffers], children=children)


class _BoolNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._values = Bits(slots)

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        self._values.enter(block, buffers[1])

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        return self._array(fetch, starts, counts, [self._values.bitmap(fetch, starts, counts)])


class _FixedWidthNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._values, self._width = Stored(slots), int(type_.byte_width)

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        self._values.enter(block, buffers[1])

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        if counts is None:
            data = self._values.read_each(fetch, starts * self._width, self._width)
        else:
            data = self._values.read(fetch, starts * self._width, counts * self._width)
        return self._array(fetch, starts, counts, [pa.py_buffer(data)])


class _BytesNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._offsets = Offsets(slots, type_ in (pa.large_string(), pa.large_binary()))
        self._data = Stored(slots)

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        self._offsets.enter(block, buffers[1], buffers[2].size if buffers[2] else 0)
        self._data.enter(block, buffers[2])

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        offsets, firsts, sizes = self._offsets.read(fetch, starts, counts)
        return self._array(
            fetch, starts, counts, [offsets, pa.py_buffer(self._data.read(fetch, firsts, sizes))]
        )


class _ListNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._offsets = Offsets(slots, types.is_large_list(type_))
        self._items = node_for(type_.field(0).type, slots)

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        self._offsets.enter(block, buffers[1], len(items := array.values))
        self._items.enter(block, items)

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        offsets, firsts, items = self._offsets.read(fetch, starts, counts)
        return self._array(fetch, starts, counts, [offsets], [self._items.read(fetch, firsts, items)])


class _FixedListNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._items = node_for(type_.value_type, slots)

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        self._items.enter(block, array.values)

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        size = self.type.list_size
        items = np.full(len(starts), size) if counts is None else counts * size
        return self._array(fetch, starts, counts, [], [self._items.read(fetch, starts * size, items)])


class _StructNode(_NullableNode):
    def __init__(self, type_: pa.DataType, slots: TablePlan) -> None:
        super().__init__(type_, slots)
        self._fields = [node_for(field.type, slots) for field in type_]

    def _enter(self, block: BlockEntry, array: pa.Array, buffers: list[pa.Buffer]) -> None:
        for index, field in enumerate(self._fields):
            field.enter(block, array.field(index))

    def read(self, fetch: Fetch, starts: Indices, counts: Indices | None) -> pa.Array:
        return self._array(
            fetch, starts, counts, [], [one.read(fetch, starts, counts) for one in self._fields]
        )


_KINDS: list[tuple[type[_NullableNode], list[Any]]] = [
    (_BoolNode, [types.is_boolean]),
    (
        _FixedWidthNode,
        [
            types.is_integer,
            types.is_floating,
            types.is_temporal,
            types.is_decimal,
            types.is_fixed_size_binary,
        ],
    ),
    (_BytesNode, [types.is_string, types.is_binary, types.is_large_string, types.is_large_binary]),
    (_ListNode, [types.is_list, types.is_large_list, types.is_map]),
    (_FixedListNode, [types.is_fixed_size_list]),
    (_StructNode, [types.is_struct]),
]
