"""Tell the user's own modules, which ship by value, from installed ones, which ship by name."""

import functools
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType

OWN_PACKAGES = ("mapper", "mapper_workers")
# Not from `sysconfig`: an audit hook may ask while that module is half set up.
_STANDARD_LIBRARY = os.path.dirname(functools.__file__) + os.sep


def is_site_folder(path: str) -> bool:
    return "/site-packages/" in (closed := f"/{path}/") or "/dist-packages/" in closed


def is_surely_installed(name: str, location: str) -> bool:
    """Goes by the text alone, so it is cheap enough to ask of every module that is loaded."""
    return (
        location.startswith(_STANDARD_LIBRARY)
        or is_site_folder(location)
        or name.partition(".")[0] in OWN_PACKAGES
    )


def is_users_module(module: ModuleType) -> bool:
    name = getattr(module, "__name__", "")
    if name == "__main__" or sys.modules.get(name) is not module:
        return name == "__main__" or not _is_installed(name, _location(module) or "")
    location = _location(module)
    if location is None:
        # Made by hand, or by a compiled package for its own parts.
        parent = sys.modules.get(name.partition(".")[0])
        if parent is not None and parent is not module:
            return is_users_module(parent)
        return module.__spec__ is None and name not in sys.stdlib_module_names
    return is_users_file(name, location) and not location.endswith(tuple(EXTENSION_SUFFIXES))


def is_users_function(function: FunctionType) -> bool:
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    return home is None or is_users_module(home)


def is_users_file(module_name: str, location: str) -> bool:
    return not _is_installed(module_name, location)


def _location(module: ModuleType) -> str | None:
    attributes = vars(module)
    location = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), None)
    return location if isinstance(location, str) else None


def spec_location(spec: ModuleSpec) -> str | None:
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


def find_on_disk(name: str) -> ModuleSpec | None:
    """Where a module would be imported from. Unlike `importlib.util.find_spec`, runs no parent package."""
    parent, _, _ = name.rpartition(".")
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    if isinstance(loaded, ModuleSpec):
        return loaded
    try:
        if not parent:
            return importlib.util.find_spec(name)
        parent_spec = find_on_disk(parent)
        folders = parent_spec and parent_spec.submodule_search_locations
        return PathFinder.find_spec(name, list(folders)) if folders else None
    except (ImportError, KeyError, ValueError):
        return None


@functools.cache
def _is_installed(name: str, location: str) -> bool:
    top_name = name.partition(".")[0]
    if is_surely_installed(name, location):
        return True
    if top_name in sys.stdlib_module_names:
        library = str(Path(functools.__file__).resolve().parents[1])
        return not location or os.path.realpath(location).startswith(library + os.sep)
    # `pip install --target` puts packages in any folder, even beside the user's own code.
    return bool(location) and bool(_distributions(top_name, _import_root(name, location)))


def version_of(name: str) -> str:
    """What changes when the installed module `name` does, whether or not it has been imported."""
    if (found := _place_of(name)) is None:
        return ""
    location, root = found
    if names := _distributions(name.partition(".")[0], root):
        return " ".join(names)
    try:
        stat = os.stat(location)
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns}"


def _place_of(name: str) -> tuple[str, str] | None:
    """A module's file, and the folder that it is imported from. None for Python's modules, and for ours."""
    top_name = name.partition(".")[0]
    if top_name in OWN_PACKAGES:
        return None  # An upgrade must not orphan stored jobs.
    spec = find_on_disk(name) or find_on_disk(top_name)
    location = spec and spec_location(spec)
    if not spec or not location or (top_name in sys.stdlib_module_names and not is_site_folder(location)):
        return None
    return location, _import_root(spec.name, location)


def metadata_folders(top_name: str) -> tuple[Path, list[Path]] | None:
    """An installed package's own folder or file, and the metadata of the distributions that it comes from."""
    if (found := _place_of(top_name)) is None:
        return None
    location, root = Path(found[0]), found[1]
    folders = [Path(root, name) for name in _distributions(top_name, root)]
    return location.parent if location.stem == "__init__" else location, folders


def own_roots() -> dict[str, str]:
    """The folders that this process has the project's packages from."""
    specs = filter(None, map(find_on_disk, OWN_PACKAGES))
    return {spec.name: _import_root(spec.name, spec.origin) for spec in specs if spec.origin}


def release_of(name: str) -> str:
    """As `version_of`, if that can be compared between machines."""
    version = version_of(name)
    return version.replace(".dist-info", "").replace(".egg-info", "") if version.endswith("-info") else ""


def _import_root(name: str, location: str) -> str:
    path = Path(location).absolute()
    depth = name.count(".") + path.name.startswith("__init__.")
    return str(path.parents[min(depth, len(path.parents) - 1)])


def _distributions(top_name: str, root: str) -> tuple[str, ...]:
    try:
        return _distributions_at(top_name, root, os.stat(root).st_mtime_ns)
    except OSError:
        return ()


@functools.lru_cache(maxsize=1024)
def _distributions_at(top_name: str, root: str, _root_changed_ns: int) -> tuple[str, ...]:
    """The `name-version.dist-info` folders that own a package. Much quicker than `importlib.metadata`."""
    # Beside an editable install's source lies an egg-info folder, which does not make it installed.
    suffixes = (".dist-info", ".egg-info") if is_site_folder(root) else (".dist-info",)
    folders = sorted(entry for entry in os.listdir(root) if entry.endswith(suffixes))
    if same_name := [entry for entry in folders if entry.lower().startswith(f"{top_name.lower()}-")]:
        return tuple(same_name)
    return tuple(entry for entry in folders if _lists_package(Path(root, entry), top_name))


def _lists_package(metadata: Path, top_name: str) -> bool:
    for file_name in ("top_level.txt", "RECORD"):
        try:
            text = b"\n" + (metadata / file_name).read_bytes() + b"\n"
        except OSError:
            continue
        return any(f"\n{top_name}{end}".encode() in text for end in "\n/.")
    return False
