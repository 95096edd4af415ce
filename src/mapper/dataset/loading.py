"""`mapper.load`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..sources.files import open_files
from ..sources.listing import list_files
from ..sources.memory import MemorySource
from ..sources.objects import check_unique, to_table
from ..sources.results import finished_manifest, is_result, result_source
from ..store.documents import Manifest
from .dataset import Dataset
from .formats import Format


def load(source: Any) -> Dataset:
    """Open a dataset. No row is read yet, nothing is written, and no stored code is run.

    `source` is a path, glob, list of paths or folder of Arrow (file or stream) or Parquet files; a
    result's folder; a `pa.Table`, a DataFrame, a list of dicts or a dict of columns; or anything with
    `__arrow_c_stream__`.
    """
    if isinstance(source, Dataset):
        return source
    names = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(name, str | os.PathLike) for name in names):
        return _load_paths([os.fsdecode(name) for name in names])
    table = to_table(source)
    check_unique(table.column_names, "the table")
    return Dataset(MemorySource(table))


def open_result(folder: Path, manifest: Manifest, format: Format = "python") -> Dataset:
    return Dataset(result_source(folder, manifest), format, folder, manifest.failures)


def _load_paths(names: list[str]) -> Dataset:
    path = Path(os.path.abspath(os.path.expanduser(names[0])))
    is_whole = len(names) == 1 and bool(names[0]) and os.path.exists(path)
    if is_whole and is_result(path):
        return open_result(path, finished_manifest(path))
    return Dataset(open_files(list_files(names)), path=path if is_whole else None)
