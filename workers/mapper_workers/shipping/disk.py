"""The user's modules that a worker must import from disk: hashed at the call, checked at import."""

import ast
import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from .capture import modules_named_by
from .origins import find_on_disk, is_users_file, spec_location
from .references import Import


@dataclass
class DiskImports:
    """Where importing some modules leads, by way of the user's files."""

    digests: dict[str, str] = field(default_factory=dict)
    """Of the user's modules, by name."""
    installed: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    in_memory: set[str] = field(default_factory=set)
    """Those of the user's that the caller has loaded, if a module that it has not loaded can read them."""
    names_read: set[str] = field(default_factory=set)
    """The names and attributes that such a module reads, or that a function assigns to as `global`."""


def follow_imports(names: Iterable[str]) -> DiskImports:
    found = DiskImports()
    pending, seen = list(names), set()
    while pending:
        name = pending.pop()
        if name in seen or name == "__main__":
            continue
        seen.add(name)
        spec = find_on_disk(name)
        location = spec_location(spec) if spec else None
        if spec is None or location is None:
            continue
        if not is_users_file(name, location):
            found.installed.add(name)
        elif os.path.isfile(location):
            outline = _outline_of(Path(location).read_bytes(), location, is_loaded=name in sys.modules)
            found.digests[name] = outline.digest
            found.files.add(location)
            found.names_read.update(outline.names)
            pending.extend(modules_named_by(outline.imports, spec.parent))
    if found.digests.keys() - sys.modules.keys():
        found.in_memory = found.digests.keys() & sys.modules.keys()
    return found


class _Outline(NamedTuple):
    digest: str
    names: frozenset[str]
    imports: tuple[Import, ...]


@functools.lru_cache(maxsize=1024)
def _outline_of(source: bytes, location: str, is_loaded: bool) -> _Outline:
    tree = _parse(source, location)
    return _Outline(_digest(source, tree), frozenset(_names_in(tree, is_loaded)), tuple(_imports_in(tree)))


def _names_in(tree: ast.Module | None, is_loaded: bool) -> Iterable[str]:
    for node in ast.walk(tree) if tree else ():
        match node:
            case ast.Global(names):
                yield from names
            case ast.Name(name) | ast.Attribute(_, name) | ast.alias(name) if not is_loaded:
                yield name


def top_level_imports(source: bytes, location: str) -> set[str]:
    return {one.name.partition(".")[0] for one in _imports_in(_parse(source, location)) if not one.level}


# Two threads in `catch_warnings` can leave every warning off for good. Two in `ast.parse` raise
# SystemError on some Pythons, such as 3.11.7 (python/cpython#106905).
_parsing = threading.RLock()
MAX_PARSE_RETRIES = 5
os.register_at_fork(
    before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
)


def _parse(source: bytes, location: str) -> ast.Module | None:
    if not location.endswith(".py"):
        return None
    try:
        with _parsing, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for _ in range(MAX_PARSE_RETRIES):  # The lock does not hold back other code that parses.
                with contextlib.suppress(SystemError):
                    return ast.parse(source)
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _digest(source: bytes, tree: ast.Module | None) -> str:
    """Of the syntax tree where there is one, which leaves out comments and layout."""
    import hashlib  # Slow, and most workers import nothing from disk.

    return hashlib.blake2b(ast.dump(tree).encode() if tree else source, digest_size=16).hexdigest()


def _imports_in(tree: ast.Module | None) -> Iterable[Import]:
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.Import):
            yield from (Import(alias.name, 0, ()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield Import(node.module or "", node.level, tuple(alias.name for alias in node.names))


class SourceChanged(BaseException):
    """Not an `Exception`: no `except ImportError` in the user's code, and no skipping, may hide it."""


@dataclass
class ImportGuard:
    """A worker's first meta path finder. Refuses a module of the user's that was edited since the call."""

    digests: dict[str, str]
    called_at_ns: int
    roots: Mapping[str, str]
    """The folders that some top-level names are to be found in."""
    is_import_guard = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        path = [self.roots[name]] if name in self.roots else path
        finders = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if (
            spec
            and spec.origin
            and type(spec.loader) is SourceFileLoader
            and is_users_file(name, spec.origin)
        ):
            spec.loader = _CheckedLoader(name, spec.origin, self)
        return spec

    def check(self, name: str, location: str, source: bytes) -> None:
        if name in self.digests:
            is_same = _digest(source, _parse(source, location)) == self.digests[name]
        else:
            # Imported under a computed name, so not hashed. Code that libraries generate while they
            # run is newer than the call too, but lies off the import path.
            stat = os.stat(location)
            is_new = min(stat.st_mtime_ns, stat.st_ctime_ns) > self.called_at_ns
            folders = (*_PATH_AT_START, *self.roots.values())
            is_same = not (is_new and any(location.startswith(folder + os.sep) for folder in folders))
        if not is_same:
            raise SourceChanged(location)


_PATH_AT_START = [os.path.abspath(entry) for entry in sys.path]


class _CheckedLoader(SourceFileLoader):
    def __init__(self, name: str, location: str, guard: ImportGuard) -> None:
        super().__init__(name, location)
        self._guard = guard

    def get_code(self, fullname: str) -> CodeType:
        # Compiled from the very bytes that were checked: a cached .pyc misses an edit within one second.
        source = self.get_data(self.path)
        self._guard.check(fullname, self.path, source)
        return compile(source, self.path, "exec", dont_inherit=True)
