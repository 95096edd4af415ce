"""Hash a payload by what it means: not by comments, line numbers, file paths, addresses or set order."""

import contextlib
import dataclasses
import dis
import enum
import marshal
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import xxhash

from .annotations import with_plain_annotations
from .assignments import Script
from .bulk import Elements, bytes_of, is_bulky_array, is_copied_to_pickle, reduction_with_elements
from .capture import InstalledModule, ModulePart, capture, ships_by_name, whole_module
from .contents import content_of
from .disk import follow_imports
from .excerpts import Excerpt, excerpt, is_settings
from .flows import uses_of_name
from .origins import OWN_PACKAGES, is_users_module, release_of, version_of
from .pickled import Recorded, contents_of
from .reductions import special_reduction
from .references import references_in
from .secrecy import Redactor, is_secret
from .switches import Switch, script_state

MAX_NAMED_PARTS = 500

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, type(Ellipsis)})
_PLAIN_PATHS = (PosixPath, PurePosixPath, PureWindowsPath)
_MARSHAL_WITHOUT_SHARING = 2
_CODE_ATTRIBUTES = (
    *("co_names", "co_varnames", "co_freevars", "co_cellvars"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
_MEANINGFUL_CODE_FLAGS = 0x04 | 0x08 | 0x20 | 0x80 | 0x200  # *args, **kwargs and the kinds of generator.
_STORE_LINE = ("STORE_NAME", "__firstlineno__")
_COMPILED_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_CLASS_BOOKKEEPING = {
    *("__module__", "__qualname__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("_abc_impl", "__signature__", "_value2member_map_", "_hashable_values_"),
    # pydantic derives these from the rest of the class, and puts addresses in them.
    *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"),
    *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__pydantic_decorators__"),
}


class Unhashable(Exception):
    def __init__(self, trail: list[str], reason: str) -> None:
        super().__init__(f"{' -> '.join(trail)}: {reason}")


class Texts(NamedTuple):
    """Where the strings of a payload are, any of which may name a file. Other values lie among them."""

    in_code: set[str]
    captured: list[Sequence[Any]]
    in_libraries: list[Sequence[Any]]
    """Inside objects of installed classes."""


class Digest(NamedTuple):
    whole: str
    parts: dict[str, str]
    """Short digests of named values and packages, to tell a user which of them changed."""
    packages: dict[str, str]
    """The content of each installed package that is used."""
    texts: Texts
    module_files: set[str]
    """Of the user's modules that were hashed from disk."""


Aliases = Mapping[str, tuple[str, str]]
"""For names that this project defines: the module and name to hash instead."""
KnownArrays = dict[tuple[int, str | bytes], tuple[weakref.ref[Any], bytes]]
"""Hashes of arrays and tensors, so that the digests of one call read each of them once."""


def digest(
    values: dict[str, Any],
    script: Script,
    aliases: Aliases,
    scheme: int,
    also_uses: Sequence[str],
    known: KnownArrays,
) -> Digest:
    """Raises `Unhashable`, naming the value, where the same input would not give the same digest.

    Scheme 1 is that of the first release, by which its jobs are still found. `also_uses` names packages.
    """
    packages: dict[str, str] = {}
    hasher = _Hasher(aliases, scheme, packages, known)
    first = hasher.digest(values, script, also_uses)
    if scheme > 1 and hasher.ran_foreign_code:
        hasher = _Hasher(aliases, scheme, packages, known)  # Frees any copies that the first was given.
        if (second := hasher.digest(values, script, also_uses)).whole != first.whole:
            unstable = [name for name, part in first.parts.items() if second.parts.get(name) != part]
            raise Unhashable(unstable[:1], "it pickles differently every time")
    return first


def _hash(*pieces: Any) -> bytes:
    hasher = xxhash.xxh3_128()
    for piece in pieces:
        data = memoryview(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        hasher.update(data.nbytes.to_bytes(8, "little"))
        hasher.update(data)
    return hasher.digest()


def _hash_elements(elements: Elements) -> bytes:
    """As `_hash("bytes", ...)` of them all."""
    hasher = xxhash.xxh3_128(len(b"bytes").to_bytes(8, "little") + b"bytes")
    hasher.update(elements.nbytes.to_bytes(8, "little"))
    for piece in elements:
        hasher.update(piece)
    return hasher.digest()


class _Hasher:
    def __init__(self, aliases: Aliases, scheme: int, packages: dict[str, str], known: KnownArrays) -> None:
        self._known = known
        self._aliases = aliases
        self._is_first_scheme = scheme == 1
        self._packages = packages
        self._redact = Redactor({} if self._is_first_scheme else os.environ)
        self._texts = Texts(set(), [], [])
        self._found = self._texts.captured
        self.ran_foreign_code = False
        self._parts: dict[str, bytes] = {}
        self._trail: list[str] = []
        self._open: dict[int, int] = {}
        # Holds on to each object: a temporary's address would otherwise be used again.
        self._done: dict[int, tuple[bytes, Any]] = {}
        self._imported_names: set[str] = set()
        self._versions: dict[str, str] = {}

    def digest(self, values: dict[str, Any], script: Script, also_uses: Sequence[str]) -> Digest:
        try:
            body = self._named(values)
        except RecursionError:
            raise Unhashable(self._trail[:4], "it is nested too deeply") from None
        on_disk = follow_imports(self._imported_names)
        sources = self._named({f"module {name}": part for name, part in on_disk.digests.items()})
        packages = sorted({name.partition(".")[0] for name in on_disk.installed})
        whole = _hash(body, sources, *map(self._by_name, packages))
        if not self._is_first_scheme:
            state = script_state(script, [*self._versions, *also_uses], on_disk)
            whole = _hash(whole, *self._settings(state))
        parts = {name: part.hex()[:8] for name, part in list(self._parts.items())[-MAX_NAMED_PARTS:]}
        return Digest(whole.hex(), parts, self._packages, self._texts, on_disk.files)

    def _settings(self, state: dict[str, Switch | ModulePart]) -> Iterable[bytes]:
        for name, one in state.items():
            if isinstance(one, Switch) and not one.counts:
                continue
            value = one.value if isinstance(one, Switch) else one.attributes
            # One that cannot be hashed is not carried either, and `pack` says so.
            with contextlib.suppress(Unhashable, RecursionError):
                yield b"" if is_secret(name) else self._named({name: value})
            self._open.clear()

    def _named(self, values: dict[str, Any], prefix: str = "") -> bytes:
        pieces: list[Any] = []
        for name in sorted(values):
            self._trail.append(prefix + name)
            part = self._visit(values[name])
            self._trail.pop()
            self._parts[prefix + name] = _hash(self._parts.get(prefix + name, b""), part)
            pieces += [name, part]
        return _hash(*pieces)

    def _visit(self, obj: Any) -> bytes:
        kind = type(obj)
        if kind in (bytes, bytearray):
            return _hash(kind.__name__, obj)
        if kind is pickle.PickleBuffer:
            if is_bulky_array(array := memoryview(obj).obj):
                return self._once(array, "buffer", lambda: _hash("buffer", obj.raw()))
            return _hash("buffer", obj.raw())
        if kind is Elements:
            return self._once(obj.array, "bytes", lambda: _hash_elements(obj))
        if kind is str:
            self._found.append((obj,))
            obj = self._redact(obj)
        if kind in _ATOMS:
            return _hash(marshal.dumps(obj, _MARSHAL_WITHOUT_SHARING))
        if id(obj) in self._done:
            return self._done[id(obj)][0]
        if id(obj) in self._open:
            return _hash("cycle", str(len(self._open) - self._open[id(obj)]))
        self._open[id(obj)] = len(self._open)
        result = self._visit_new(obj)
        del self._open[id(obj)]
        self._done[id(obj)] = (result, obj)
        return result

    def _once(self, array: Any, label: str | bytes, compute: Callable[[], bytes]) -> bytes:
        key = id(array), label
        if key not in self._known or self._known[key][0]() is not array:
            self._known[key] = weakref.ref(array), compute()
        return self._known[key][1]

    def _all(self, label: str, items: Iterable[Any]) -> bytes:
        items = list(items)
        if _ATOMS.issuperset(map(type, items)):  # A vocabulary of a million words, in one step.
            self._found.append(items)
            if self._redact.may_apply_to(data := marshal.dumps(items, _MARSHAL_WITHOUT_SHARING)):
                masked = [self._redact(one) if type(one) is str else one for one in items]
                data = marshal.dumps(masked, _MARSHAL_WITHOUT_SHARING)
            return _hash(label, "flat", data)
        return _hash(label, *map(self._visit, items))

    def _visit_new(self, obj: Any) -> bytes:
        kind = type(obj)
        if kind in (list, tuple):
            return self._all(kind.__name__, obj)
        if kind is dict:
            return _hash("dict", self._all("keys", obj), self._all("values", obj.values()))
        if isinstance(obj, set | frozenset):
            members = sorted(map(self._visit, obj))
            return _hash("set", self._visit(kind), self._visit(getattr(obj, "__dict__", None)), *members)
        if isinstance(obj, CodeType):
            flags = obj.co_flags & _MEANINGFUL_CODE_FLAGS
            self._texts.in_code.update(references_in(obj).texts)
            with self._noting_texts_in([]):  # The names of its variables name no file.
                return self._all(
                    "code", [flags, *_steps(obj), *(getattr(obj, name, 0) for name in _CODE_ATTRIBUTES)]
                )
        if isinstance(obj, FunctionType | type) and ships_by_name(obj):
            return self._by_name(obj.__module__, obj.__qualname__)
        if isinstance(obj, FunctionType) and not special_reduction(obj):
            return self._function(obj)
        if isinstance(obj, type):
            return self._class(obj)
        if isinstance(obj, ModuleType):
            return self._visit_new(whole_module(obj)) if is_users_module(obj) else self._by_name(obj.__name__)
        if isinstance(obj, ModulePart):
            return _hash("module", self._named(obj.attributes, f"{obj.module.__name__}."))
        if isinstance(obj, InstalledModule):
            return _hash(self._by_name(obj.name), self._named(obj.attributes, f"{obj.name}."))
        if isinstance(obj, Excerpt):
            return _hash("excerpt", self._named(obj.attributes, f"{self._trail[-1]}."))
        if isinstance(obj, Recorded):
            return self._all("pickled", obj.parts)
        if isinstance(obj, PurePath):
            self._found.append((str(obj),))
            if kind in _PLAIN_PATHS and not self._is_first_scheme:
                # From Python 3.13 its pickle holds the pieces that it was joined from.
                return _hash(kind.__name__, self._redact(str(obj)))
        is_users = not ships_by_name(kind) or kind.__module__ in ("builtins", "functools") or is_settings(obj)
        texts = [] if isinstance(obj, PurePath) else self._found if is_users else self._texts.in_libraries
        with self._noting_texts_in(texts):
            return self._tensor(obj) or self._reduced(obj)

    @contextlib.contextmanager
    def _noting_texts_in(self, found: list[Sequence[Any]]) -> Iterator[None]:
        outer, self._found = self._found, found
        try:
            yield
        finally:
            self._found = outer

    def _by_name(self, module_name: str, name: str = "") -> bytes:
        owner, dot, member = name.partition(".")
        if owner in self._aliases and module_name.partition(".")[0] in OWN_PACKAGES:
            module_name, owner = self._aliases[owner]
            return _hash("installed", module_name, owner + dot + member, "")
        if module_name not in self._versions:
            version = self._versions[module_name] = self._version(module_name)
            if version:
                self._parts[f"package {module_name.partition('.')[0]}"] = _hash(version)
        return _hash("installed", module_name, name, self._versions[module_name])

    def _version(self, module_name: str) -> str:
        if self._is_first_scheme:
            return version_of(module_name)
        if (top_name := module_name.partition(".")[0]) not in self._packages:
            self._packages[top_name] = release_of(top_name) + content_of(top_name)
        return self._packages[top_name]

    def _as_read(self, function: FunctionType, values: dict[str, Any]) -> dict[str, Any]:
        """With each settings object cut down to what the function reads of it."""
        cut = {}
        for name, value in () if self._is_first_scheme else values.items():
            with contextlib.suppress(ValueError):  # The cell is empty.
                value = value.cell_contents if isinstance(value, CellType) else value
            if isinstance(value, ModulePart) or is_settings(value):
                cut[name] = excerpt(value, uses_of_name(function, name))
        return values | cut

    def _function(self, function: FunctionType) -> bytes:
        captured = capture(function, follows_literals=not self._is_first_scheme)
        self._imported_names.update(captured.imported_names)
        is_library_code = captured.home is not None and not is_users_module(captured.home)
        keyword_defaults = sorted((function.__kwdefaults__ or {}).items())
        return _hash(
            self._all("function", [function.__name__, function.__code__, function.__defaults__]),
            self._all("extras", [keyword_defaults, vars(function), captured.imported_parts]),
            self._visit(captured.home if is_library_code else None),
            self._named(self._as_read(function, captured.globals)),
            self._named(self._as_read(function, captured.cells)),
        )

    def _class(self, cls: type) -> bytes:
        if cls.__flags__ & _COMPILED_TYPE_FLAG:
            return self._by_name(cls.__module__, cls.__qualname__)
        attributes = {name: value for name, value in vars(cls).items() if name not in _CLASS_BOOKKEEPING}
        attributes = with_plain_annotations(cls, attributes)
        if not attributes.get("__annotations__"):
            attributes.pop("__annotations__", None)  # Made on first use.
        if dataclasses.is_dataclass(cls) and str(cls.__doc__).startswith(f"{cls.__name__}("):
            del attributes["__doc__"]  # Generated, from the repr of the defaults.
        if not self._is_first_scheme and (decorators := vars(cls).get("__pydantic_decorators__")):
            groups = (getattr(decorators, field.name) for field in dataclasses.fields(decorators))
            attributes["validators"] = [(name, one.info) for group in groups for name, one in group.items()]
        members = [(one.name, one.value) for one in cls] if isinstance(cls, enum.EnumMeta) else []  # type: ignore[var-annotated]
        head = self._all("class", [cls.__name__, type(cls), cls.__bases__, members])
        return _hash(head, self._named(attributes, f"{cls.__name__}."))

    def _tensor(self, obj: Any) -> bytes | None:
        """A torch tensor's pickle holds the address of its storage."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(obj, torch.Tensor) or obj.is_meta:
            return None
        head = self._all("tensor", [type(obj), str(obj.dtype), str(obj.layout), tuple(obj.shape), vars(obj)])

        def with_values() -> bytes:
            dense = obj.detach().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
            return _hash(head, bytes_of(dense.resolve_conj().resolve_neg().contiguous()))

        return self._once(obj, head, with_values)

    def _reduced(self, obj: Any) -> bytes:
        reduction: Any = special_reduction(obj)
        if reduction is None:
            self.ran_foreign_code = True
            reducer = cloudpickle.Pickler.dispatch_table.get(type(obj))
            if is_bulky_array(obj) and is_copied_to_pickle(obj):
                reducer = reduction_with_elements
            try:
                reduction = reducer(obj) if reducer else obj.__reduce_ex__(5)
            except RecursionError:
                raise
            except Exception as error:
                raise Unhashable(self._trail, f"{type(error).__name__}: {error}") from error
        if isinstance(reduction, str):
            module_name = getattr(obj, "__module__", None) or type(obj).__module__
            wrapped = getattr(obj, "__wrapped__", None) if not ships_by_name(obj) else None
            return _hash(self._by_name(module_name, reduction), self._visit(wrapped))
        builder, arguments, state, items, pairs = (*reduction, None, None, None)[:5]
        if type(state) is dict and state.keys() == getattr(obj, "__dict__", {}).keys():
            # The order of an object's attributes means nothing.
            state = dict(sorted(state.items(), key=lambda item: str(item[0])))
        if not self._is_first_scheme and type(arguments) is tuple:
            arguments, state = tuple(map(contents_of, arguments)), contents_of(state)
        return self._all("object", [builder, arguments, state, list(items or ()), list(pairs or ())])


def _steps(code: CodeType) -> tuple[Any, Any]:
    """The constants and the instructions, less the line number that a class body stores from Python 3.13."""
    if "__firstlineno__" not in code.co_names:
        return code.co_consts, code.co_code
    steps = [(one.opname, one.argval) for one in dis.get_instructions(code)]
    if sys.version_info < (3, 14) or _STORE_LINE not in steps:
        return tuple(None if one == code.co_firstlineno else one for one in code.co_consts), code.co_code
    # A small number now lies in the instruction itself.
    del steps[steps.index(_STORE_LINE) - 1]
    return (), steps
