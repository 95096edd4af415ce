"""From the paths, globs and folders that a user names to files, and to splits."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import InputError
from ..fs.interface import AnyPath
from ..fs.paths import absolute, fs_of, parse_path
from .cards import CardConfig, config_named, configs_in
from .huggingface import saved_split_names
from .logged_tables import warn_of_tables_around
from .loose import DEFAULT_SPLIT, Loose, labelled
from .loose_listing import LooseLister
from .names import FILES, METADATA_NAMES, OTHER_KINDS
from .options import FileOptions
from .partitions import spelt_depth
from .patterns import base_of, is_folder, matches_of
from .table_listing import TableLister, is_whole_dataset


@dataclass(frozen=True)
class Listed:
    given: list[AnyPath]
    """What the user named, parsed: on the Hub, at the commit that was listed."""
    paths: list[AnyPath]
    """Files, and folders that are yet to be opened."""
    depth: int
    """Of an absolute path, the parts from here on may name partitions."""
    loose: Loose | None = None
    """In place of `paths`."""
    is_metadata: bool = False
    """Whether `paths` are tables that were found, and may name the media beside them."""


def listed_splits(
    names: Sequence[str | AnyPath], options: FileOptions, *, by_names: bool, config: str | None = None
) -> dict[str, Listed]:
    """A folder always shows its splits. Files that the user named do so only with `by_names`."""
    lister, given = _Lister(options), [parse_path(name, InputError) for name in names]
    splits: Mapping[str, list[AnyPath] | Loose]
    try:
        expanded = list(map(lister.expand, given))
        paths = [path for found, _ in expanded for path in found]
        if len(paths) == 1 and is_folder(paths[0]):
            splits = lister.splits_of_folder(paths[0], config, by_names)
        elif config is not None:
            raise InputError(f"name={config!r} picks a config of a folder's README.md. Give that folder.")
        elif loose := lister.loose.as_rows(paths):
            splits = {DEFAULT_SPLIT: loose}
        else:
            splits = lister.tables.splits_among(paths) if by_names else {DEFAULT_SPLIT: paths}
    finally:
        lister.tables.sieve.warn()
    tables = {name: found for name, found in splits.items() if not isinstance(found, Loose)}
    if len(given) > 1 or paths != given or is_folder(paths[0]):
        warn_of_tables_around(
            path for found in tables.values() for path in found if path.suffix and fs_of(path).can_list
        )
    depth, named = spelt_depth([base for _, base in expanded]), set(given)
    rows = {name: found for name, found in splits.items() if isinstance(found, Loose)}
    rows = rows if options.file_format == FILES else labelled(rows)

    def listed(name: str) -> Listed:
        if name in rows:
            return Listed(given, [], depth, rows[name])
        is_metadata = all(path.name in METADATA_NAMES and path not in named for path in tables[name])
        return Listed(given, tables[name], depth, is_metadata=is_metadata)

    return {name: listed(name) for name in splits}


class _Lister:
    def __init__(self, options: FileOptions) -> None:
        self._file_format = options.file_format
        self.tables = TableLister(options)
        self.loose = LooseLister(options, self.tables)

    def expand(self, path: AnyPath) -> tuple[list[AnyPath], AnyPath]:
        """The files and folders that a path or a pattern stands for, and the folder that it spells out."""
        # A file that exists wins over a pattern: brackets are common in real names.
        if fs_of(path).exists(path):
            return [path], path if is_folder(path) else path.parent
        where = "" if absolute(path) == path else f" (looked from {os.getcwd()})"
        if not glob.has_magic(str(path)) or not fs_of(path).can_list:
            raise InputError(f"there is no file or folder {path}{where}. Check the path.")
        if (base := base_of(path)) is None or not (found := self._matching(path, base)):
            raise InputError(f"no file matches {path}{where}. Check the pattern.")
        return found, base

    def _matching(self, pattern: AnyPath, base: AnyPath) -> list[AnyPath]:
        others = self.loose.matching(matches := matches_of(pattern), pattern, base)
        return (
            others
            if others or self._file_format in OTHER_KINDS
            else self.tables.among(matches, pattern, base)
        )

    def splits_of_folder(
        self, folder: AnyPath, name: str | None, by_names: bool
    ) -> Mapping[str, list[AnyPath] | Loose]:
        """Of the folder that the user named. Tables come first: other kinds are data where there is none."""
        if name is None and self._file_format == FILES:
            return self.loose.splits_in(folder, by_names)
        if name is None and (is_whole_dataset(folder) or saved_split_names(folder)):
            return self.tables.splits_in(folder)
        configs = configs_in(folder)
        if name is None and not self._must_choose(folder, configs):
            return self.tables.by_card(folder, configs) or self.loose.splits_in(folder, by_names)
        config = config_named(name, configs, folder)
        splits = {split: self._matching_any(patterns, folder) for split, patterns in config.patterns.items()}
        inner = folder / config.folder if config.folder else folder
        if not (any(splits.values()) if splits else is_folder(inner)):
            raise InputError(
                f"{folder} has no file of the config {config.name!r}. Download it, or choose another."
            )
        found = {split: self.loose.as_rows(files) or files for split, files in splits.items() if files}
        return found or self.loose.splits_in(inner, by_names)

    def _must_choose(self, folder: AnyPath, configs: list[CardConfig]) -> bool:
        """Whether to go straight to the default config. Tables load even where only some configs are present."""
        if not any(config.patterns or config.folder for config in configs):
            return False
        # The Hub may have hundreds of configs, too many to compare.
        if not fs_of(folder).can_peek or self._file_format in OTHER_KINDS:
            return True
        if any(config.folder and not config.patterns for config in configs):
            try:
                TableLister(FileOptions()).by_layout(folder)  # Such folders have always loaded as splits.
            except InputError:
                return True
        default = next((config for config in configs if config.is_default), configs[0])
        patterns = [folder / pattern for own in default.patterns.values() for pattern in own]
        return any(self.loose.has_no_table(matches_of(pattern), pattern, folder) for pattern in patterns)

    def _matching_any(self, patterns: list[str], folder: AnyPath) -> list[AnyPath]:
        found = list(dict.fromkeys(file for one in patterns for file in self._matching(folder / one, folder)))
        return (
            [file for file in found if file.name in METADATA_NAMES]
            if self.loose.is_described(found)
            else found
        )
