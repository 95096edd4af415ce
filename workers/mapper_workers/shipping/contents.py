"""What an installed package holds, and which others it builds on."""

import base64
import csv
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .origins import metadata_folders

_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)


def content_of(top_name: str) -> str:
    """A digest that is the same for two installs of the same files. Empty for Python's own modules."""
    if (found := metadata_folders(top_name)) is None:
        return ""
    location, folders = found
    records = [folder / "RECORD" for folder in folders if (folder / "RECORD").exists()]
    hashes = {name: one for record in records for name, one in _recorded(record)}
    if not hashes:
        sources = location.rglob("*.py") if location.is_dir() else [location]
        hashes = {str(path.relative_to(location.parent)): _hash_of(str(path)) for path in sources}
    return hashlib.blake2b(repr(sorted(hashes.items())).encode(), digest_size=16).hexdigest()


def _recorded(record: Path) -> Iterator[tuple[str, str]]:
    """The installer's hashes, but for sources that have been edited since."""
    installed_ns, root = record.stat().st_mtime_ns, str(record.parent.parent)
    for name, recorded in _entries(record, installed_ns):
        is_trusted = recorded and not (name.endswith(".py") and _stamp(f"{root}/{name}")[0] >= installed_ns)
        yield name, recorded if is_trusted else _hash_of(f"{root}/{name}")


@functools.lru_cache(maxsize=64)
def _entries(record: Path, _changed_ns: int) -> list[tuple[str, str]]:
    """Without scripts and metadata, which hold the paths of one environment."""
    rows = csv.reader(record.read_text("utf-8", "replace").splitlines())
    return [
        (row[0], "".join(row[1:2]))
        for row in rows
        if row and not row[0].startswith("..") and not row[0].endswith(".pyc") and ".dist-info/" not in row[0]
    ]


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
        metadata = folder / "METADATA"
        text = metadata.read_text("utf-8", "replace") if metadata.exists() else ""
        for name, condition in _REQUIREMENT.findall(text):
            if (with_extras or "extra" not in condition) and (name := _normal(name)) not in seen:
                seen.add(name)
                pending += [(one, False) for one in _installed_in(folder.parent) if _project_of(one) == name]
    return top_name in used


def _folders_of(top_name: str) -> list[Path]:
    return found[1] if (found := metadata_folders(top_name)) else []


@functools.lru_cache(maxsize=8)
def _installed_in(root: Path) -> list[Path]:
    return list(root.glob("*.dist-info"))


def _project_of(folder: Path) -> str:
    return _normal(folder.name.partition("-")[0])


def _normal(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")
