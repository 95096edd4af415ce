"""The files that count as read by every row: those that the function names, and those of `depends_on=`."""

import contextlib
import glob
import os
from collections.abc import Iterable, Sequence
from typing import Any

import psutil

from mapper_workers.shipping.digest import Texts

from ..compute.relevance import CODE_SUFFIXES, is_irrelevant, model_files
from ..errors import InputError
from ..fs.paths import fs_of, parse_path
from ..results.layout import Layout
from ..sources.patterns import matches_of

MAX_PATH_CHARS = 1024
MAX_ITEMS_OF_NAMES = 1_000
"""A longer list is a vocabulary: of its strings, only those with a slash may be paths."""
MAX_JOINED_FOLDERS = 20


def strings_in(groups: Iterable[Sequence[Any]]) -> set[str]:
    return {
        one
        for group in groups
        for one in group
        if type(one) is str and ("/" in one or len(group) <= MAX_ITEMS_OF_NAMES) and len(one) < MAX_PATH_CHARS
    }


def named_in(texts: Texts) -> list[str]:
    own = texts.in_code | strings_in(texts.captured)
    here = set(os.listdir()) | {".", "..", "~", ""}

    def existing(names: Iterable[str]) -> list[str]:
        candidates = (name for name in names if name.strip("./") and name.partition("/")[0] in here)
        return sorted(filter(os.path.exists, map(os.path.expanduser, candidates)))

    folders = list(filter(os.path.isdir, existing(own)))[:MAX_JOINED_FOLDERS]
    # As in `MODELS / "tagger.bin"` and `f"{MODELS}/tagger.bin"`.
    names = [text.lstrip("/") for text in texts.in_code if "." in text and len(text) < MAX_PATH_CHARS]
    paths = {
        *existing(own | strings_in(texts.in_libraries)),
        *(os.path.join(folder, name) for folder in folders for name in names),
        *(path for folder in folders for path in model_files(folder)),
    }
    files = [
        path
        for path in sorted(paths)
        if os.path.isfile(path)
        and not path.endswith((*CODE_SUFFIXES, ".log"))
        and not is_irrelevant(os.path.abspath(path))
    ]
    logs = _being_written() if files else set()
    return [path for path in files if not logs or os.path.realpath(path) not in logs]


def _being_written() -> set[str]:
    with contextlib.suppress(psutil.Error, OSError):
        return {
            file.path for file in psutil.Process().open_files() if getattr(file, "mode", "") in ("w", "a")
        }
    return set()


def located(path: str, working_folder: str) -> str:
    return os.path.join(working_folder, path) if fs_of(path).can_map else path


def dependencies(
    patterns: Sequence[str], own: Layout, working_folder: str, must_match: bool = False
) -> list[str]:
    """The files that `depends_on=` stands for, but for the job's own. A folder stands for all that it holds."""
    files: list[str] = []
    for pattern in (str(parse_path(pattern)) for pattern in patterns):
        path = parse_path(located(pattern, working_folder))
        fs, is_relative = fs_of(path), str(path) != pattern
        found = [path] if fs.exists(path) else matches_of(path) if glob.has_magic(pattern) else []
        if must_match and not found:
            raise InputError(f"depends_on names {pattern}, but no file is there. Check the path.")
        inside = (file for one in found for file in (fs.glob(one, "**/*") if fs.is_folder(one) else [one]))
        files += (
            str(file).removeprefix(os.path.join(working_folder, "") * is_relative)
            for file in inside
            if not fs.is_folder(file) and file.suffix != ".pyc" and not str(file).startswith(f"{own.root}/")
        )
    return files
