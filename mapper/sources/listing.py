"""From the paths, globs and folders that a user names to files, and to splits."""

import contextlib
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..errors import InputError, suggest
from ..fs.interface import AnyPath
from ..fs.paths import absolute, fs_of, parse_path
from .cards import CardConfig, configs_in
from .huggingface import is_saved_dataset, saved_split_names
from .logged_tables import is_read_by_log, warn_of_tables_around
from .loose import DEFAULT_SPLIT as DEFAULT_SPLIT
from .loose import Loose, labelled
from .loose_listing import FilesBySplit, LooseLister
from .names import (
    FILES,
    METADATA_NAMES,
    OTHER_KINDS,
    format_by_name,
    is_bookkeeping,
    kind_by_name,
    natural_order,
    split_by_name,
)
from .options import FileOptions
from .partitions import is_partition, spelt_depth
from .patterns import base_of, is_folder, matches_of
from .results import is_result
from .sieve import Sieve, is_hidden, may_be_data

_SAME_FAMILY = {"tsv": "csv", "jsonl": "json"}


@dataclass(frozen=True)
class Listed:
    paths: list[AnyPath]
    """Files, and folders that are yet to be opened."""
    depth: int
    """Of an absolute path, the parts from here on may name partitions."""
    loose: Loose | None = None
    """In place of `paths`."""
    is_metadata: bool = False
    """Whether `paths` are tables that were found, and may name the media beside them."""


def is_whole_dataset(path: AnyPath) -> bool:
    """A folder that lists its own files."""
    return is_result(path) or is_saved_dataset(path) or is_read_by_log(path)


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
            splits = lister.splits_among(paths) if by_names else {DEFAULT_SPLIT: paths}
    finally:
        lister.sieve.warn()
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
            return Listed([], depth, rows[name])
        is_metadata = all(path.name in METADATA_NAMES and path not in named for path in tables[name])
        return Listed(tables[name], depth, is_metadata=is_metadata)

    return {name: listed(name) for name in splits}


def _in_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(set(paths), key=lambda one: natural_order(str(one)))


def _is_of_parts(folder: AnyPath) -> bool:
    """As Spark writes `events.parquet/` and `lang=de/`."""
    return bool(format_by_name(folder.name)) or is_partition(folder.name)


class _Lister:
    def __init__(self, options: FileOptions) -> None:
        self._file_format = options.file_format
        self.sieve = Sieve(bool(options.file_format or options.delimiter))
        self.loose = LooseLister(options, is_whole_dataset)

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
            else self._tables_among(matches, pattern, base)
        )

    def _tables_among(self, matches: list[AnyPath], pattern: AnyPath, base: AnyPath) -> list[AnyPath]:
        files: list[AnyPath] = []
        folders: list[AnyPath] = []
        for one in _in_order(matches):
            between = [name for name in one.parts[len(base.parts) : -1] if name not in pattern.parts]
            if any(map(is_bookkeeping, between)):
                continue
            if any(map(is_hidden, between)):
                self.sieve.leave_out(
                    "its folder starts with '_', and so is hidden", filter(may_be_data, [one])
                )
            else:
                (folders if is_folder(one) else files).append(one)
        wholes = {one for one in folders if is_whole_dataset(one)}
        # `results/**` matches both a result and its shards.
        files = [one for one in files if wholes.isdisjoint(one.parents)]
        found = self.sieve.data_among(files, by_pattern=True, wants_hidden=is_hidden(pattern.name))
        # Where nothing that matches is data, reading it will say why.
        unusable = (
            []
            if found
            else [one for one in files if not is_hidden(one.name) and not is_bookkeeping(one.name)]
        )
        if "**" not in pattern.parts or pattern.name not in ("**", "*"):  # Those match what is inside too.
            taken = {parent for one in found for parent in one.parents}
            plain = [one for one in folders if one not in taken and wholes.isdisjoint([one, *one.parents])]
            has_files = bool(found or wholes)
            for folder in self._holding_data(plain):
                if _is_of_parts(folder) or not has_files:
                    found += self._files_under(folder)
                else:
                    self.sieve.leave_out("the pattern matches it as a folder, beside files", [folder])
        return _in_order([*found, *wholes]) or unusable

    def _holding_data(self, folders: Iterable[AnyPath]) -> list[AnyPath]:
        shown = [one for one in folders if not is_bookkeeping(one.name) and not one.name.startswith(".")]
        full = [one for one in shown if is_result(one) or any(map(_is_visible_data, one.glob("**/*")))]
        self.sieve.leave_out(
            "a name that starts with '_' is hidden", (one for one in full if is_hidden(one.name))
        )
        return [one for one in full if not is_hidden(one.name)]

    def _contents(self, folder: AnyPath) -> tuple[list[AnyPath], list[AnyPath]]:
        """Its data files, and its folders that hold some."""
        try:
            entries = _in_order(folder.iterdir())
        except PermissionError as error:
            raise InputError(f"cannot list {folder}: {error.strerror}. Check its permissions.") from None
        folders = dict.fromkeys(one for one in entries if one.is_dir())
        files = self.sieve.data_among([one for one in entries if one not in folders], by_pattern=False)
        return self._of_one_format(folder, files), self._holding_data(folders)

    def _files_under(self, folder: AnyPath) -> list[AnyPath]:
        if is_whole_dataset(folder):
            return [folder]
        files, folders = self._contents(folder)
        return _in_order([*files, *(file for one in folders for file in self._files_under(one))])

    def _of_one_format(self, folder: AnyPath, files: list[AnyPath]) -> list[AnyPath]:
        families: dict[str, list[AnyPath]] = {}
        for file in files:
            if found := format_by_name(file.name):
                families.setdefault(_SAME_FAMILY.get(found, found), []).append(file)
        if self._file_format and families:
            return families.get(_SAME_FAMILY.get(self._file_format, self._file_format), [])
        if len(families) > 1:
            raise InputError(
                f"{folder} has both {' and '.join(families)} files. Choose with file_format=, or a pattern."
            )
        return files

    def splits_among(self, files: Sequence[AnyPath]) -> FilesBySplit:
        """By the files' names."""
        splits: FilesBySplit = {}
        for path in files:
            if name := split_by_name(path.name):
                splits.setdefault(name, []).append(path)
        if len(splits) <= 1 and sum(map(len, splits.values())) < len(files):
            return {DEFAULT_SPLIT: list(files)}
        unnamed = (path for path in files if not split_by_name(path.name))
        self.sieve.leave_out(
            f"the other files name the splits {list(splits)}, and this name has none", unnamed
        )
        return splits

    def splits_of_folder(
        self, folder: AnyPath, config: str | None, by_names: bool
    ) -> Mapping[str, list[AnyPath] | Loose]:
        """Of the folder that the user named. Tables come first: other kinds are data where there is none."""
        is_saved = self._file_format != FILES and (is_whole_dataset(folder) or saved_split_names(folder))
        if is_saved and config is None:
            return self.splits_in(folder)
        configs = configs_in(folder) if self._file_format != FILES or config else []
        # To compare configs takes a look at the files of each, and on the Hub there may be hundreds.
        if config is not None or (configs and not fs_of(folder).can_peek):
            chosen = _config_named(config, configs, folder)
            folder = folder / chosen.folder if chosen.folder and not chosen.patterns else folder
            by_card = self._files_of(chosen, folder)
        else:
            by_card = self._by_card(folder, configs)
        if by_card:
            return {name: self.loose.as_rows(files) or files for name, files in by_card.items()}
        return self.loose.splits_in(folder, self.splits_among, lambda: self._by_layout(folder), by_names)

    def _files_of(self, config: CardConfig, folder: AnyPath) -> FilesBySplit:
        splits = {split: self._matching_any(patterns, folder) for split, patterns in config.patterns.items()}
        if not is_folder(folder) or (splits and not any(splits.values())):
            raise InputError(
                f"{folder} has no file of the config {config.name!r}. Download it, or choose another."
            )
        return {split: files for split, files in splits.items() if files}

    def _matching_any(self, patterns: list[str], folder: AnyPath) -> list[AnyPath]:
        found = list(dict.fromkeys(file for one in patterns for file in self._matching(folder / one, folder)))
        return (
            [file for file in found if file.name in METADATA_NAMES]
            if self.loose.is_described(found)
            else found
        )

    def splits_in(self, folder: AnyPath) -> FilesBySplit:
        """The files, or the one whole dataset, of each split in a folder."""
        if is_whole_dataset(folder):
            return {DEFAULT_SPLIT: [folder]}
        if names := saved_split_names(folder):
            return {name: [folder / name] for name in names}
        return self._by_card(folder, configs_in(folder)) or self._by_layout(folder)

    def _by_layout(self, folder: AnyPath) -> FilesBySplit:
        files, subfolders = self._contents(folder)
        if files:
            results = list(filter(is_result, subfolders))
            self.sieve.leave_out(
                "a result beside files is more likely made from them than part of them", results
            )
            subfolders = [one for one in subfolders if one not in results]
        if any(is_partition(one.name) for one in subfolders) or (files and subfolders):
            for other in (one for one in subfolders if not _is_of_parts(one)):
                raise InputError(
                    f"{folder} has data both in {'files' if files else 'partitions'} and in {other.name!r}. "
                    f"Name the files with a pattern, such as {folder}/**/*.parquet."
                )
            files = _in_order([*files, *(file for one in subfolders for file in self._files_under(one))])
            files = self._of_one_format(folder, files)
        if files:
            return self.splits_among(files)
        if not subfolders:
            raise InputError(
                f"{folder} has no data file: none is named as Arrow, Parquet, CSV, TSV, JSON, text, .npy, a tar, an "
                "image or audio. For a row for each file, pass file_format='files'."
            )
        inner = {one.name: self.splits_in(one) for one in subfolders}
        if len(inner) == 1 and not split_by_name(subfolders[0].name) and not is_result(subfolders[0]):
            return inner[subfolders[0].name]
        for name, splits in inner.items():
            if len(splits) > 1:
                raise InputError(
                    f"{folder} holds several datasets with splits of their own. Name one, such as {folder / name}."
                )
        return {name: next(iter(splits.values())) for name, splits in inner.items()}

    def _by_card(self, folder: AnyPath, configs: list[CardConfig]) -> FilesBySplit:
        """Those of the default config. Empty if the card lists no file that is here."""

        def files_of(patterns: list[str]) -> list[AnyPath]:
            each = (self._tables_among(matches_of(folder / one), folder / one, folder) for one in patterns)
            return list(dict.fromkeys(file for files in each for file in files))

        found = {
            one.name: {split: files_of(patterns) for split, patterns in one.patterns.items()}
            for one in configs
        }
        present = {
            name: {file for files in splits.values() for file in files} for name, splits in found.items()
        }
        if not (present := {name: files for name, files in present.items() if files}):
            return {}
        if len(present) > 1:
            with contextlib.suppress(InputError):
                splits = self._by_layout(folder)
                # Where each config is a folder of one split, those have always been loaded as splits.
                if {name: set(files) for name, files in splits.items()} == present:
                    return splits
            self.sieve.left_out.clear()
        defaults = [one.name for one in configs if one.is_default and one.name in present]
        if not defaults and len(present) > 1:
            raise _no_default(folder, list(present))
        listed = {file for files in present.values() for file in files}
        others = (
            one
            for one in _in_order(folder.glob("**/*"))
            if one not in listed and _is_visible_data(one, folder)
        )
        self.sieve.leave_out("no config in README.md lists it", others)
        chosen = next(one for one in configs if one.name == [*defaults, *present][0])
        if self._file_format in OTHER_KINDS or any(kind_by_name(file.name) for file in present[chosen.name]):
            return self._files_of(chosen, folder)
        return {split: files for split, files in found[chosen.name].items() if files}


def _no_default(folder: AnyPath, names: list[str]) -> InputError:
    return InputError(
        f"{folder / 'README.md'} has the configs {names}, and no default. Choose one with name=."
    )


def _config_named(name: str | None, configs: list[CardConfig], folder: AnyPath) -> CardConfig:
    configs = configs or [CardConfig("default", True, {}, "")]
    for config in configs:
        if config.name == name or (name is None and config.is_default):
            return config
    names = [config.name for config in configs]
    if name is None:
        raise _no_default(folder, names)
    raise InputError(f"{folder} has no config {name!r}. {suggest(name, names)}")


def _is_visible_data(path: AnyPath, within: AnyPath | None = None) -> bool:
    names = path.parts[len(within.parts) :] if within else [path.name]
    return not any(map(is_hidden, names)) and may_be_data(path) and not path.is_dir()
