"""From the paths, globs and folders that a user names to a list of files, in natural order."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from .results import is_result

DATA_SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc", ".parquet", ".parq", ".pq")


def list_files(names: Sequence[str]) -> list[str]:
    return [path for name in names for path in _expand(os.path.expanduser(name))]


def natural_order(path: str) -> tuple[list[int | str], str]:
    """`part-2` before `part-10`."""
    pieces = re.split(r"([0-9]+)", path)
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def _expand(name: str) -> list[str]:
    if "://" in name:
        raise InputError(f"{name} is a URL, and only local files can be read. Download it first.")
    if os.path.isdir(name):
        return _list_folder(Path(name))
    # A file that exists wins over a pattern: brackets are common in real names.
    if os.path.lexists(name):
        return [name]
    if not glob.has_magic(name):
        raise InputError(f"there is no file or folder {name} (looked from {os.getcwd()}). Check the path.")
    matches = sorted(filter(os.path.isfile, glob.glob(name, recursive=True)), key=natural_order)
    if not matches:
        raise InputError(f"no file matches {name} (looked from {os.getcwd()}). Check the pattern.")
    return matches


def _list_folder(folder: Path) -> list[str]:
    if is_result(folder):
        raise InputError(f"{folder} is a result, which must be loaded on its own.")
    if (folder / "state.json").exists() and (folder / "dataset_info.json").exists():
        return _saved_by_datasets(folder)
    try:
        entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from None
    for entry in entries:
        if entry.is_dir() and not is_result(entry) and any(map(_is_data, entry.rglob("*"))):
            raise InputError(
                f"{folder} has data in its subfolder {entry.name!r}. Name one subfolder, or give a pattern "
                f"such as {folder}/**/*.parquet."
            )
    files = sorted((str(entry) for entry in entries if _is_data(entry)), key=natural_order)
    if not files:
        raise InputError(f"{folder} has no data file: none ends in {', '.join(DATA_SUFFIXES)}.")
    return files


def _is_data(path: Path) -> bool:
    return path.suffix.lower() in DATA_SUFFIXES and not path.is_dir()


def _saved_by_datasets(folder: Path) -> list[str]:
    """Other Arrow files in a `save_to_disk` folder are caches of later work."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return [str(folder / entry["filename"]) for entry in state["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {folder / 'state.json'}: {error!r}. Save the dataset again.") from None
