"""From the paths, globs and folders that a user names to files, and to splits."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from .huggingface import is_saved_dataset, saved_split_names
from .names import format_by_name, natural_order, split_by_name
from .results import is_result

DEFAULT_SPLIT = "train"
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAME_FAMILY = {"tsv": "csv", "jsonl": "json"}


def is_whole_dataset(path: str) -> bool:
    """A folder that lists its own files."""
    return is_result(Path(path)) or is_saved_dataset(Path(path))


def expand(name: str) -> list[str]:
    """The files and folders that a path or a pattern stands for."""
    if "://" in name:
        raise InputError(f"{name} is a URL, and only local files can be read. Download it first.")
    name = os.path.expanduser(name)
    # A file that exists wins over a pattern: brackets are common in real names.
    if os.path.lexists(name):
        return [name]
    if not glob.has_magic(name):
        raise InputError(f"there is no file or folder {name} (looked from {os.getcwd()}). Check the path.")
    folder = next((str(parent) for parent in Path(name).parents if parent.is_dir()), "")
    pattern = (
        os.path.join(glob.escape(folder), os.path.relpath(name, folder)) if glob.has_magic(folder) else name
    )
    matches = [
        path
        for path in glob.glob(pattern, recursive=True)
        if (is_whole_dataset(path) if os.path.isdir(path) else not _is_bookkeeping(Path(path)))
    ]
    # `results/**` matches both a result and its shards.
    wholes = {os.path.normpath(path) for path in matches if os.path.isdir(path)}
    matches = [path for path in matches if wholes.isdisjoint(map(str, Path(path).parents))]
    if not matches:
        raise InputError(f"no file matches {name} (looked from {os.getcwd()}). Check the pattern.")
    return sorted(matches, key=natural_order)


def _is_bookkeeping(path: Path) -> bool:
    return path.name.startswith((".", "_", "~$")) or path.name in _NOT_DATA or "_mapper" in path.parts


def splits_among(files: Sequence[str]) -> dict[str, list[str]]:
    """By the files' names. Where they name several splits, files that name none are left out."""
    splits: dict[str, list[str]] = {}
    for path in files:
        if name := split_by_name(path):
            splits.setdefault(name, []).append(path)
    if len(splits) > 1 or sum(map(len, splits.values())) == len(files):
        return splits
    return {DEFAULT_SPLIT: list(files)}


def splits_in(folder: Path, file_format: str | None) -> dict[str, list[str]]:
    """The files, or the one whole dataset, of each split in a folder."""
    if is_whole_dataset(str(folder)):
        return {DEFAULT_SPLIT: [str(folder)]}
    if names := saved_split_names(folder):
        return {name: [str(folder / name)] for name in names}
    try:
        entries = sorted(
            (one for one in folder.iterdir() if not _is_bookkeeping(one)),
            key=lambda one: natural_order(one.name),
        )
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from None
    files = _data_files(folder, entries, file_format)
    # Beside files, a result is more likely made from them than a part of them.
    subfolders = [
        one for one in entries if one.is_dir() and _holds_data(one) and not (files and is_result(one))
    ]
    if subfolders and (files or "=" in subfolders[0].name):
        reason = (
            f"has data both in files and in {subfolders[0].name!r}"
            if files
            else "is partitioned by folder names"
        )
        raise InputError(f"{folder} {reason}. Name the files with a pattern, such as {folder}/**/*.parquet.")
    if files:
        return splits_among(files)
    if not subfolders:
        raise InputError(f"{folder} has no data file: none is named as Arrow, Parquet, CSV, TSV or JSON.")
    inner = {one.name: splits_in(one, file_format) for one in subfolders}
    if len(inner) == 1 and not split_by_name(subfolders[0].name) and not is_result(subfolders[0]):
        return inner[subfolders[0].name]
    for name, splits in inner.items():
        if len(splits) > 1:
            raise InputError(
                f"{folder} holds several datasets with splits of their own. Name one, such as {folder / name}."
            )
    return {name: next(iter(splits.values())) for name, splits in inner.items()}


def _data_files(folder: Path, entries: list[Path], file_format: str | None) -> list[str]:
    families: dict[str, list[str]] = {}
    for entry in entries:
        if (found := format_by_name(entry.name)) and not entry.is_dir():
            families.setdefault(_SAME_FAMILY.get(found, found), []).append(str(entry))
    if file_format:
        unnamed = [
            str(one) for one in entries if not one.is_dir() and one.suffix.lower() not in (".md", ".py")
        ]
        return families.get(_SAME_FAMILY.get(file_format, file_format), [] if families else unnamed)
    if len(families) > 1:
        raise InputError(
            f"{folder} has both {' and '.join(families)} files. Choose with file_format=, or a pattern."
        )
    return next(iter(families.values()), [])


def _holds_data(folder: Path) -> bool:
    return is_result(folder) or any(
        format_by_name(one.name) and not _is_bookkeeping(one) for one in folder.rglob("*")
    )
