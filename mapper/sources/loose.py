"""Files that are no tables: which kind of them is the data, and how they fall into splits and classes."""

import posixpath
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..errors import InputError
from ..fs.interface import AnyPath, Walked
from ..fs.paths import fs_of
from ..fs.references import as_text
from ..messages import some_of
from ..warning import warn
from .names import (
    FILES,
    TAR,
    TXT,
    is_bookkeeping,
    is_document,
    is_junk,
    is_passed_folder,
    is_readme,
    is_split_name,
    is_stray,
    kind_by_name,
    split_by_name,
)

DEFAULT_SPLIT = "train"
DOMINANCE = 10
"""A kind with this many times the files of all the others is the data."""

ByKind = dict[str | None, list[str]]


class Loose(NamedTuple):
    """Files that are a row each."""

    kind: str
    files: Walked
    """By their whole paths, in order."""
    labels: list[str] = []  # noqa: RUF012


def files_in(folder: AnyPath) -> Walked:
    walked = fs_of(folder).walk(folder, lambda name: not is_passed_folder(name))
    return {name: version for name, version in walked.items() if not is_junk(name[name.rfind("/") + 1 :])}


def by_kind(names: Iterable[str]) -> ByKind:
    kinds: ByKind = {}
    for name in names:
        kinds.setdefault(kind_by_name(name), []).append(name)
    return kinds


def chosen(kinds: ByKind, wanted: str | None, where: object) -> tuple[str, list[str]] | None:
    """The kind that is the data, and its files. A warning names any others that might be."""
    if wanted == FILES:
        every = [name for names in kinds.values() for name in names]
        return FILES, [name for name in every if "/" in name or not is_readme(name)] or every
    found = {kind: names for kind, names in kinds.items() if kind}
    found[TXT] = [name for name in found.get(TXT, ()) if not is_readme(posixpath.basename(name))]
    found = {kind: names for kind, names in found.items() if names}
    unknown = [name for name in kinds.get(None, ()) if not is_bookkeeping(posixpath.basename(name))]
    if wanted and wanted not in found:  # Then the names do not say.
        return wanted, [name for name in unknown if not is_readme(posixpath.basename(name))]
    if not found:
        return None
    kind = wanted or _main_kind(found, where)
    others = [name for other, names in found.items() if other != kind for name in names if not is_stray(name)]
    others += (name for name in unknown if not is_document(posixpath.basename(name)))
    if others and not wanted:
        warn(
            f"left out {some_of(sorted(others))} in {where}: the data are taken to be its {kind} files. "
            "To choose, pass file_format=."
        )
    return kind, found[kind]


def _main_kind(found: dict[str, list[str]], where: object) -> str:
    counts = {kind: len(names) for kind, names in found.items() if not all(map(is_stray, names))}
    counts = counts or {kind: len(names) for kind, names in found.items()}
    main = max(counts, key=counts.__getitem__)
    rest = sum(counts.values()) - counts[main]
    # One tar may hold more than all the files beside it.
    if not rest or (counts[main] >= DOMINANCE * rest and (main == TAR or TAR not in counts)):
        return main
    seen = " and ".join(
        f"{count:,} {kind} (such as {min(found[kind])})" for kind, count in sorted(counts.items())
    )
    choices = " or ".join(map(repr, sorted(counts)))
    raise InputError(
        f"{where} has files of several kinds: {seen}. Choose with file_format={choices}, or a pattern."
    )


def by_split(names: list[str], kind: str, where: object) -> dict[str, list[str]]:
    """Folders are splits if their names say so. Otherwise they are classes, or mere folders."""
    shared = posixpath.dirname(posixpath.commonprefix(names))
    if named := [one for one in shared.split("/") if is_split_name(one)]:
        return {named[0]: names}
    start = len(shared) + bool(shared)
    folders: dict[str, list[str]] = {}
    for name in names:
        end = name.find("/", start)
        folders.setdefault(name[start:end] if end > 0 else "", []).append(name)
    beside = folders.pop("", [])
    if folders and _are_splits(folders, start, is_strict=kind == FILES) and not (beside and kind == FILES):
        if beside := [name for name in beside if not is_stray(name)]:
            warn(
                f"left out {some_of(beside)} in {where}: the other files lie in the splits {sorted(folders)}."
            )
        return dict(sorted(folders.items()))
    return {DEFAULT_SPLIT: names}


def _are_splits(folders: dict[str, list[str]], start: int, is_strict: bool) -> bool:
    """A class may be called `train`, or `test_tube`."""
    if (are_all_named := all(map(split_by_name, folders))) or is_strict:
        return are_all_named
    plain = list(filter(is_split_name, folders))
    return len(plain) > 1 or any(folders[one][0].count("/", start) > 1 for one in plain)


def by_file_names(names: list[str]) -> dict[str, list[str]]:
    """Only where every name gives a split: among many, some are bound to by chance."""
    splits: dict[str, list[str]] = {}
    for name in names:
        if not (split := split_by_name(name)):
            return {DEFAULT_SPLIT: names}
        splits.setdefault(split, []).append(name)
    return splits if len(splits) > 1 else {DEFAULT_SPLIT: names}


def label_of(path: str) -> str:
    return as_text(path.rsplit("/", 2)[-2])


def labelled(splits: Mapping[str, Loose]) -> dict[str, Loose]:
    """The names of the files' folders are the classes of all splits, where a split's files lie equally deep."""
    classes = {}
    for split, loose in splits.items():
        folders = {path[: path.rfind("/") + 1] for path in loose.files}
        names = set(map(label_of, folders))
        if len({folder.count("/") for folder in folders}) > 1:
            shallow = min(loose.files, key=lambda path: path.count("/"))
            warn(f"{shallow} lies less deep than other {loose.kind} files, so their folders give no labels.")
        elif len(folders) > 1 or not any(name == split or split_by_name(name) for name in names):
            classes[split] = names
    every = sorted(set().union(*classes.values()))
    return {
        split: loose._replace(labels=every if split in classes and len(every) > 1 else [])
        for split, loose in splits.items()
    }
