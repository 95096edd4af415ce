"""The source files of the user's modules, for a machine that may not have them.

What is in memory ships by value. These serve what a worker imports from disk.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from .disk import top_level_imports
from .origins import find_on_disk, is_users_file, spec_location


class SourceFile(NamedTuple):
    data: bytes
    mtime_ns: int


class Package(NamedTuple):
    """A top-level module or package."""

    root: str
    """The folder that it is imported from."""
    files: Mapping[str, SourceFile]
    """By their paths from `root`."""


def bundle(names: Iterable[str], import_path: Sequence[str]) -> dict[str, Package]:
    """Those of these top-level names that are the user's, and the user's packages that they import."""
    found: dict[str, Package] = {}
    pending, seen = list(names), {"__main__"}
    while pending:
        if (name := pending.pop()) not in seen and (package := _read(name, import_path)):
            found[name] = package
            pending += (
                one for path, file in package.files.items() for one in top_level_imports(file.data, path)
            )
        seen.add(name)
    return found


def _read(name: str, import_path: Sequence[str]) -> Package | None:
    spec = PathFinder.find_spec(name, list(import_path)) or find_on_disk(name)
    location = spec_location(spec) if spec else None
    if spec is None or location is None or not is_users_file(name, location):
        return None
    top = Path(next(iter(spec.submodule_search_locations or ()), location)).absolute()
    if top.name not in (name, f"{name}.py"):
        return None
    paths = _python_files(top) if top.is_dir() else [top]
    files = {
        str(path.relative_to(top.parent)): SourceFile(path.read_bytes(), path.stat().st_mtime_ns)
        for path in paths
        if path.is_file()
    }
    return Package(str(top.parent), files) if files else None


def _python_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = filter(str.isidentifier, folders)
        yield from (Path(parent, name) for name in names if name.endswith(".py"))


def lay_out(packages: Mapping[str, Package], new_folder: Callable[[], str]) -> dict[str, str]:
    """The folder to import each package from: its own where that has the same code, and so its data files."""
    roots, copies = {}, ""
    for name, package in packages.items():
        if all(_holds(Path(package.root, path), file.data) for path, file in package.files.items()):
            roots[name] = package.root
            continue
        roots[name] = copies = copies or new_folder()
        for path, file in package.files.items():
            (target := Path(copies, path)).parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(file.data)
            os.utime(target, ns=(file.mtime_ns, file.mtime_ns))  # By this an edit since the call is known.
    return roots


def _holds(path: Path, data: bytes) -> bool:
    try:
        return path.read_bytes() == data
    except OSError:
        return False
