"""The dict that the function gets. A column is converted only when some row first reads it."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, NoReturn, cast

import pyarrow as pa

from ..values.columns import KEEP
from ..values.copies import is_unchanged, thaw

_stored, _has = dict.__getitem__, dict.__contains__
_NO_DEFAULT: Any = object()


DELETED = object()
"""In place of a value: the function removed this key."""


def _count_of_one_local() -> int:
    value = object()
    return sys.getrefcount(value)


SOLE_HOLDER = _count_of_one_local()
"""What `sys.getrefcount` says of an object that only a local variable holds. It differs between Pythons."""


class UnreadColumn:
    """Stands in a row for a value that has not been read. Shared by all the rows of one chunk."""

    __slots__ = ("_decode", "_decoded", "format", "is_immutable", "is_media", "shared")

    def __init__(self, decode: Callable[[], Any], is_immutable: bool, format: str, is_media: bool) -> None:
        self._decode = decode
        self._decoded: list[Any] = []
        self.is_immutable = is_immutable
        self.format = format
        self.is_media = is_media
        self.shared: Any = None
        """The values, once decoded, if they can be handed out as they are."""

    def value(self, index: int) -> Any:
        if not self._decoded:
            # Of threads that race here the first wins, since values handed back are known by their identity.
            self._decoded.append(self._decode())
            del self._decoded[1:]
            self.shared = self._decoded[0] if self.is_immutable else None
        return self._decoded[0][index]

    def _refuse(self) -> NoReturn:
        raise TypeError("compiled code read the row's storage directly; pass it dict(row) instead")

    # Such code gets this object. It must fail there, and not pass for a value.
    __bool__ = __str__ = __repr__ = _refuse


class Seen:
    """What the calls of one task have asked of their rows so far."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.probed: set[Any] = set()
        """Keys that were looked for, present or not."""
        self.lists = False

    def reading(self, name: str, decode: Callable[[], Any]) -> Callable[[], Any]:
        def read() -> Any:
            self.read.add(name)
            return decode()

        return read

    def row_class(self) -> "type[Row]":
        """Its rows report here. On the class, that costs a row nothing."""
        return cast("type[Row]", _PassesForDict("Row", (Row,), {"__slots__": (), "_seen": self}))


class _Changes:
    __slots__ = ("assigned", "opened")

    def __init__(self) -> None:
        self.assigned: dict[str, None] = {}
        """In the order that the row has them."""
        self.opened: dict[str, Any] = {}
        """Values handed out that could be changed in place."""


class _PassesForDict(type):
    """For libraries that look a value's exact type up in a table, as PyYAML does."""

    def __hash__(cls) -> int:
        return hash(dict)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dict


class Row(dict[str, Any], metaclass=_PassesForDict):
    """A real dict, for code that checks; it holds an `UnreadColumn` until a key is read or assigned.

    Its maker sets `_index`, the row's place in its chunk, and `_changes` to None.
    """

    __slots__ = ("_changes", "_index")
    _changes: _Changes | None
    _index: int
    _seen: Seen

    def __getitem__(self, key: str) -> Any:
        value = _stored(self, key)
        if type(value) is not UnreadColumn:
            return value
        if (shared := value.shared) is not None:
            return shared[self._index]
        original = value.value(self._index)
        if value.is_immutable:
            return original
        given = self._track().opened[key] = thaw(original, value.format, True)
        dict.__setitem__(self, key, given)
        return given

    def _track(self) -> _Changes:
        if self._changes is None:
            self._changes = _Changes()
        return self._changes

    def __setitem__(self, key: str, value: Any) -> None:
        self._track().assigned[key] = None
        dict.__setitem__(self, key, value)

    def __delitem__(self, key: str) -> None:
        self._track().assigned.pop(key, None)
        self._seen.probed.add(key)
        dict.__delitem__(self, key)

    def __contains__(self, key: object) -> bool:
        self._seen.probed.add(key)
        return _has(self, key)

    def __missing__(self, key: str) -> NoReturn:
        self._seen.probed.add(key)
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        # Its being defined here also makes `dict(row)` and `**row` read through `__getitem__`.
        self._seen.lists = True
        return dict.__iter__(self)

    def __reversed__(self) -> Iterator[str]:
        self._seen.lists = True
        return dict.__reversed__(self)

    def __len__(self) -> int:
        self._seen.lists = True
        return dict.__len__(self)

    def keys(self) -> Any:
        self._seen.lists = True
        return dict.keys(self)

    def get(self, key: str, default: Any = None) -> Any:
        if _has(self, key):
            return self[key]
        self._seen.probed.add(key)
        return default

    def copy(self) -> dict[str, Any]:
        return {key: self[key] for key in list(self)}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def pop(self, key: str, default: Any = _NO_DEFAULT) -> Any:
        if key not in self and default is not _NO_DEFAULT:
            return default
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[str, Any]:
        if not self:
            raise KeyError("popitem(): the row is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def update(self, *others: Any, **named: Any) -> None:
        for key, value in dict(*others, **named).items():
            self[key] = value

    def clear(self) -> None:
        self._track().assigned.clear()
        self._seen.lists = True
        dict.clear(self)

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __ne__(self, other: object) -> bool:
        return self.copy() != other

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()

    def __ior__(self, other: Any) -> Any:
        self.update(other)
        return self

    def __repr__(self) -> str:
        return repr(self.copy())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (self.copy(),)


def new_row(kind: type[Row], columns: Mapping[str, UnreadColumn], index: int) -> Row:
    row = kind(columns)
    row._index, row._changes = index, None
    return row


def fill(row: Row) -> None:
    """Put the values into the row's storage, where compiled code looks. Media stay unread."""
    row._seen.lists = True
    for key, column in list(dict.items(row)):
        if type(column) is UnreadColumn and not column.is_media:
            # A value that Python cannot hold fails only a function that reads it.
            with contextlib.suppress(ValueError, OverflowError, pa.ArrowException):
                dict.__setitem__(row, key, row[key])


def updates_of(
    row: Row, returned: Mapping[Any, Any] | None, columns: Mapping[str, UnreadColumn], removed: Set[str]
) -> dict[Any, Any]:
    """What a call did to its row, by column: a new value, `KEEP` or `DELETED`. Others are untouched."""
    if (changes := row._changes) is None:
        return {} if returned is None or returned is row else dict(returned)
    updates: dict[Any, Any] = {}
    if not columns.keys() <= dict.keys(row):
        updates = {key: DELETED for key in columns if not _has(row, key)}
    for key in (*changes.assigned, *changes.opened):
        if _has(row, key) and (key not in removed or key in changes.assigned):
            updates[key] = _stored(row, key)
    if returned is not None and returned is not row:
        updates.update(returned)
    for key, given in changes.opened.items():
        column = columns[key]
        if updates.get(key, DELETED) is given and is_unchanged(
            column.value(row._index), given, column.format
        ):
            updates[key] = KEEP
    return updates
