"""The part of listing that finds images, audio, tars, text and arrays. Wherever there is a table, it stands back."""

import posixpath
from collections.abc import Iterable, Mapping, Sequence

from ..errors import InputError
from ..fs.interface import AnyPath, Walked
from ..fs.paths import absolute
from ..messages import some_of
from ..results.layout import MANIFEST_NAME, WORK_NAME
from ..warning import warn
from .loose import DEFAULT_SPLIT, ByKind, Loose, by_file_names, by_kind, by_split, chosen, files_in
from .names import (
    FILES,
    MEDIA_KINDS,
    METADATA_NAMES,
    OTHER_KINDS,
    format_by_name,
    is_bookkeeping,
    is_document,
    is_junk,
    is_passed_folder,
    is_stray,
    kind_by_name,
    natural_order,
)
from .options import FileOptions
from .patterns import is_folder, matches_inside_folders
from .sieve import is_binary_table, is_hidden, may_be_data
from .table_listing import FilesBySplit, TableLister, is_whole_dataset

ROW_KINDS = (*MEDIA_KINDS, FILES)
"""Those of which a file is a row."""


def _is_metadata(name: str) -> bool:
    return posixpath.basename(name) in METADATA_NAMES


def _has_table(folder: AnyPath, kinds: ByKind) -> bool:
    for name in kinds.get(None, ()):
        *folders, base = name.split("/")
        if base == MANIFEST_NAME or WORK_NAME in folders:
            return True
        if not any(map(is_hidden, (*folders, base))) and may_be_data(folder / name):
            return True
    return False


class LooseLister:
    def __init__(self, options: FileOptions, tables: TableLister) -> None:
        self._wanted = options.file_format if options.file_format in OTHER_KINDS else None
        self._wants_tables = not self._wanted and bool(options.file_format or options.delimiter)
        self._tables = tables

    def as_rows(self, paths: Sequence[AnyPath]) -> Loose | None:
        """If each of these files is to be a row."""
        kinds = {self._wanted or kind_by_name(str(path)) for path in paths}
        if self._wants_tables or len(kinds) > 1 or (kind := kinds.pop()) not in ROW_KINDS:
            return None
        if (self._wanted and any(map(is_folder, paths))) or (kind != FILES and _is_metadata(paths[0].name)):
            return None
        return Loose(str(kind), dict.fromkeys(str(absolute(path)) for path in paths))

    def is_described(self, paths: Sequence[AnyPath]) -> bool:
        """Whether these are media and their metadata."""
        kinds = {"metadata" if _is_metadata(path.name) else kind_by_name(path.name) for path in paths}
        return self._wanted != FILES and "metadata" in kinds and kinds <= {"metadata", *MEDIA_KINDS}

    def matching(self, matches: Iterable[AnyPath], pattern: AnyPath, base: AnyPath) -> list[AnyPath]:
        names = self._matched(matches, pattern, base)
        kind, found = chosen(by_kind(names), self._wanted, base) or (None, [])
        return [base / name for name in sorted(found, key=None if kind in ROW_KINDS else natural_order)]

    def has_no_table(self, matches: Iterable[AnyPath], pattern: AnyPath, base: AnyPath) -> bool:
        """And yet some data."""
        return any(map(kind_by_name, self._matched(matches, pattern, base)))

    def _matched(self, matches: Iterable[AnyPath], pattern: AnyPath, base: AnyPath) -> dict[str, None]:
        """Of what a pattern matches, and of what is in the folders among that. Empty if there is a table."""
        if self._wants_tables:
            return {}
        names: dict[str, None] = {}
        folders = []
        for path in matches:
            *between, name = path.parts[len(base.parts) :] or ("",)
            if any(is_passed_folder(one) for one in between if one not in pattern.parts):
                continue
            if is_folder(path):
                folders += [path] * (bool(name) and not is_passed_folder(name))
            elif not is_junk(name) or pattern.name.startswith("."):
                if not self._wanted and _is_table(path):
                    return {}
                names["/".join([*between, name])] = None
        if not self._wanted and any(map(is_whole_dataset, folders)):
            return {}
        for folder in () if matches_inside_folders(pattern) else folders:
            if (inner := files_in(folder)) and not self._wanted and _has_table(folder, by_kind(inner)):
                return {}
            names |= dict.fromkeys("/".join([*folder.parts[len(base.parts) :], name]) for name in inner)
        return names

    def splits_in(self, folder: AnyPath, by_names: bool) -> Mapping[str, list[AnyPath] | Loose]:
        if self._wants_tables:
            return self._tables.by_layout(folder)
        try:
            files = files_in(folder)
        except PermissionError as error:
            try:
                return self._refuse(folder) if self._wanted else self._tables.by_layout(folder)
            except InputError:
                raise InputError(
                    f"cannot list {error.filename}: {error.strerror}. Check its permissions."
                ) from None
        kinds = by_kind(files)
        if not self._wanted and _has_table(folder, kinds):
            return self._beside_tables(self._tables.by_layout(folder), folder, files, kinds, by_names)
        if not (found := chosen(kinds, self._wanted, folder)):
            return self._tables.by_layout(folder)
        kind, names = found
        if not names:
            return self._refuse(folder)
        tables = sorted(filter(_is_metadata, kinds.get(None, ()))) if kind in MEDIA_KINDS else []
        splits = by_split(names, kind, folder)
        if kind not in ROW_KINDS:
            paths = {
                split: [folder / one for one in sorted(own, key=natural_order)]
                for split, own in splits.items()
            }
            return (
                self._tables.splits_among(paths[DEFAULT_SPLIT]) if list(paths) == [DEFAULT_SPLIT] else paths
            )
        if any("/" not in table for table in tables):
            return {DEFAULT_SPLIT: [folder / table for table in tables]}
        if list(splits) == [DEFAULT_SPLIT] and kind != FILES and not tables:
            splits = by_file_names(names)
        return {
            split: [folder / one for one in _tables_over(own, tables)] or _rows(kind, own, folder, files)
            for split, own in splits.items()
        }

    def _refuse(self, folder: AnyPath) -> FilesBySplit:
        raise InputError(
            f"{folder} has no file for file_format={self._wanted!r}. Check the path, and the format."
        )

    def _beside_tables(
        self, splits: FilesBySplit, folder: AnyPath, files: Walked, kinds: ByKind, by_names: bool
    ) -> Mapping[str, list[AnyPath] | Loose]:
        """Several files of another kind are named in a warning, unless they are metadata's, or a split of media."""
        paths = [path for found in splits.values() for path in found]
        is_metadata = all(_is_metadata(path.name) for path in paths)
        covered = tuple(
            "".join(f"{one}/" for one in path.parts[len(folder.parts) : -1]) for path in paths if is_metadata
        )
        more: dict[str, Loose] = {}
        for kind in filter(None, kinds):
            may_be_named = is_metadata and kind in MEDIA_KINDS
            names = [
                name
                for name in kinds[kind]
                if not (is_stray(name) or (may_be_named and name.startswith(covered)))
            ]
            found = by_split(names, kind, folder) if names and may_be_named and by_names else {}
            if found and found.keys().isdisjoint([*splits, *more]):
                more |= {split: _rows(kind, own, folder, files) for split, own in found.items()}
            elif len(names) > (0 if may_be_named else 1):
                warn(
                    f"left out {some_of(sorted(names))} in {folder}: it has a table, which is taken for the data. "
                    f"To load those files instead, pass file_format={kind!r}."
                )
        return {**splits, **more}


def _is_table(path: AnyPath) -> bool:
    name = path.name
    if is_bookkeeping(name) or kind_by_name(name):
        return False
    return bool(format_by_name(name)) or (not is_document(name) and is_binary_table(path))


def _tables_over(names: list[str], tables: list[str]) -> list[str]:
    folders = {name[: name.rfind("/") + 1] for name in names} if tables else set()
    return [
        table for table in tables if any(one.startswith(table[: table.rfind("/") + 1]) for one in folders)
    ]


def _rows(kind: str, names: list[str], folder: AnyPath, versions: Walked) -> Loose:
    """In the order that `datasets` gives them."""
    prefix = posixpath.join(str(absolute(folder)), "")
    return Loose(kind, {prefix + name: versions[name] for name in sorted(names)})
