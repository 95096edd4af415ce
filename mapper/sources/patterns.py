"""The paths that a glob matches."""

from ..fs.interface import AnyPath
from ..fs.paths import fs_of


def is_folder(path: AnyPath) -> bool:
    return fs_of(path).is_folder(path)


def base_of(pattern: AnyPath) -> AnyPath | None:
    """The folders of a pattern that exist are taken as they are spelt."""
    return next((parent for parent in pattern.parents if is_folder(parent)), None)


def matches_of(pattern: AnyPath) -> list[AnyPath]:
    if (folder := base_of(pattern)) is None:
        return []
    return fs_of(folder).glob(folder, "/".join(pattern.parts[len(folder.parts) :]))


def matches_inside_folders(pattern: AnyPath) -> bool:
    """Whether it matches what is in a folder as well as the folder."""
    return "**" in pattern.parts and pattern.name in ("**", "*")
