"""From the paths, globs and folders that a user names to files, and to splits."""

import glob
import os
from collections.abc import Sequence

from ..errors import InputError
from ..fs.interface import AnyPath
from ..fs.paths import absolute, fs_of, parse_path
from .huggingface import is_saved_dataset, saved_split_names
from .names import format_by_name, natural_order, split_by_name
from .patterns import is_folder, matches_of
from .results import is_result

DEFAULT_SPLIT = "train"
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SAME_FAMILY = {"tsv": "csv", "jsonl": "json"}


def is_whole_dataset(path: AnyPath) -> bool:
    """A folder that lists its own files."""
    return is_result(path) or is_saved_dataset(path)


def expand(name: str | AnyPath) -> list[AnyPath]:
    """The files and folders that a path or a pattern stands for."""
    path = parse_path(name, InputError)
    # A file that exists wins over a pattern: brackets are common in real names.
    if fs_of(path).exists(path):
        return [path]
    where = "" if absolute(path) == path else f" (looked from {os.getcwd()})"
    if not glob.has_magic(str(path)):
        raise InputError(f"there is no file or folder {path}{where}. Check the path.")
    matches = [
        one
        for one in matches_of(path)
        if (is_whole_dataset(one) if is_folder(one) else not _is_bookkeeping(one))
    ]
    # `results/**` matches both a result and its shards.
    wholes = set(filter(is_folder, matches))
    matches = [one for one in matches if wholes.isdisjoint(one.parents)]
    if not matches:
        raise InputError(f"no file matches {path}{where}. Check the pattern.")
    return sorted(matches, key=lambda one: natural_order(str(one)))


def _is_bookkeeping(path: AnyPath) -> bool:
    return path.name.startswith((".", "_", "~$")) or path.name in _NOT_DATA or "_mapper" in path.parts


def splits_among(files: Sequence[AnyPath]) -> dict[str, list[AnyPath]]:
    """By the files' names. Where they name several splits, files that name none are left out."""
    splits: dict[str, list[AnyPath]] = {}
    for path in files:
        if name := split_by_name(path.name):
            splits.setdefault(name, []).append(path)
    if len(splits) > 1 or sum(map(len, splits.values())) == len(files):
        return splits
    return {DEFAULT_SPLIT: list(files)}


def splits_in(folder: AnyPath, file_format: str | None) -> dict[str, list[AnyPath]]:
    """The files, or the one whole dataset, of each split in a folder."""
    if is_whole_dataset(folder):
        return {DEFAULT_SPLIT: [folder]}
    if names := saved_split_names(folder):
        return {name: [folder / name] for name in names}
    try:
        entries = sorted(
            (one for one in folder.iterdir() if not _is_bookkeeping(one)),
            key=lambda one: natural_order(one.name),
        )
    except PermissionError as error:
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


def _data_files(folder: AnyPath, entries: list[AnyPath], file_format: str | None) -> list[AnyPath]:
    families: dict[str, list[AnyPath]] = {}
    for entry in entries:
        if (found := format_by_name(entry.name)) and not entry.is_dir():
            families.setdefault(_SAME_FAMILY.get(found, found), []).append(entry)
    if file_format:
        unnamed = [one for one in entries if not one.is_dir() and one.suffix.lower() not in (".md", ".py")]
        return families.get(_SAME_FAMILY.get(file_format, file_format), [] if families else unnamed)
    if len(families) > 1:
        raise InputError(
            f"{folder} has both {' and '.join(families)} files. Choose with file_format=, or a pattern."
        )
    return next(iter(families.values()), [])


def _holds_data(folder: AnyPath) -> bool:
    return is_result(folder) or any(
        format_by_name(one.name) and not _is_bookkeeping(one) for one in folder.glob("**/*")
    )
