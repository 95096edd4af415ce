"""What an installed package holds, and which others it builds on."""

import base64
import csv
import functools
import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .origins import metadata_folders

_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)


def content_of(top_name: str) -> str:
    """A digest that is the same for two installs of the same files. Empty for Python's own modules."""
    if (found := metadata_folders(top_name)) is None:
        return ""
    location, folders = found
    records = [folder / "RECORD" for folder in folders if (folder / "RECORD").exists()]
    states = tuple(map(_state_of, records))
    if any(_entries(state.record, state.installed_ns) for state in states):
        return _digest_of_records(states)
    sources = location.rglob("*.py") if location.is_dir() else [location]
    return _digest_of({str(path.relative_to(location.parent)): _hash_of(str(path)) for path in sources})


class _Install(NamedTuple):
    record: Path
    installed_ns: int
    own_hashes: tuple[tuple[str, str], ...]
    """Of the sources that have been edited since, and the files that the installer did not hash."""


def _state_of(record: Path) -> _Install:
    installed_ns, root = record.stat().st_mtime_ns, str(record.parent.parent)
    sources, doubtful = _to_check(record, installed_ns)
    edited = [name for name, path in sources if _stamp(path)[0] >= installed_ns]
    return _Install(
        record, installed_ns, tuple((one, _hash_of(f"{root}/{one}")) for one in (*edited, *doubtful))
    )


@functools.lru_cache(maxsize=64)
def _digest_of_records(states: tuple[_Install, ...]) -> str:
    hashes: dict[str, str] = {}
    for record, installed_ns, own_hashes in states:
        hashes |= _entries(record, installed_ns) | dict(own_hashes)
    return _digest_of(hashes)


def _digest_of(hashes: dict[str, str]) -> str:
    return hashlib.blake2b(repr(sorted(hashes.items())).encode(), digest_size=16).hexdigest()


@functools.lru_cache(maxsize=64)
def _to_check(record: Path, changed_ns: int) -> tuple[list[tuple[str, str]], list[str]]:
    """The names and paths of the sources, and the names of the files without a hash."""
    entries, root = _entries(record, changed_ns), str(record.parent.parent)
    sources = [(name, f"{root}/{name}") for name, one in entries.items() if one and name.endswith(".py")]
    return sources, [name for name, one in entries.items() if not one]


@functools.lru_cache(maxsize=64)
def _entries(record: Path, _changed_ns: int) -> dict[str, str]:
    """The installer's hashes. Without scripts and metadata, which hold the paths of one environment."""
    rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
    return {
        row[0]: "".join(row[1:2])
        for row in rows
        if row and not row[0].startswith("..") and not row[0].endswith(".pyc") and ".dist-info/" not in row[0]
    }


def _stamp(path: str) -> tuple[int, int]:
    try:
        stat = os.stat(path)
    except OSError:
        return 0, 0
    return stat.st_mtime_ns, stat.st_ctime_ns


def _hash_of(path: str) -> str:
    return _hash_at(path, _stamp(path))


@functools.lru_cache(maxsize=1 << 14)
def _hash_at(path: str, _stamp: tuple[int, int]) -> str:
    """As a RECORD has it."""
    try:
        digest = hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return ""
    return "sha256=" + base64.urlsafe_b64encode(digest).decode().rstrip("=")


def is_reached_from(top_name: str, used: Iterable[str]) -> bool:
    """Whether one of the `used` packages is this one, requires it, or names it in an extra."""
    wanted = set(map(_project_of, _folders_of(top_name)))
    pending = [(folder, True) for name in used for folder in _folders_of(name)]
    seen = set()
    while pending:
        folder, with_extras = pending.pop()
        if _project_of(folder) in wanted:
            return True
        for name, is_extra in _requirements(metadata := f"{folder}/METADATA", _stamp(metadata)):
            if (with_extras or not is_extra) and name not in seen:
                seen.add(name)
                pending += [(one, False) for one in _installed_in(folder.parent).get(name, ())]
    return top_name in used


@functools.lru_cache(maxsize=1024)
def _requirements(metadata: str, _stamp: tuple[int, int]) -> list[tuple[str, bool]]:
    """Projects, each with whether only an extra needs it."""
    text = Path(metadata).read_text("utf-8", "replace") if os.path.exists(metadata) else ""
    return [(_normal(name), "extra" in condition) for name, condition in _REQUIREMENT.findall(text)]


def _folders_of(top_name: str) -> list[Path]:
    return found[1] if (found := metadata_folders(top_name)) else []


@functools.lru_cache(maxsize=8)
def _installed_in(root: Path) -> dict[str, list[Path]]:
    by_project: dict[str, list[Path]] = {}
    for folder in root.glob("*.dist-info"):
        by_project.setdefault(_project_of(folder), []).append(folder)
    return by_project


def _project_of(folder: Path) -> str:
    return _normal(folder.name.partition("-")[0])


def _normal(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")
