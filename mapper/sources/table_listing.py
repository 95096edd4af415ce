"""Which tables a folder or a pattern holds, and how they fall into splits."""

import contextlib
from collections.abc import Iterable, Sequence

from ..errors import InputError
from ..fs.interface import AnyPath
from .cards import CardConfig, configs_in, no_default
from .huggingface import is_saved_dataset, saved_split_names
from .logged_tables import is_read_by_log
from .loose import DEFAULT_SPLIT
from .names import (
    format_by_name,
    is_bookkeeping,
    natural_order,
    split_by_name,
)
from .options import FileOptions
from .partitions import is_partition
from .patterns import is_folder, matches_inside_folders, matches_of
from .results import is_result
from .sieve import Sieve, is_hidden, may_be_data

_SAME_FAMILY = {"tsv": "csv", "jsonl": "json"}

FilesBySplit = dict[str, list[AnyPath]]


def is_whole_dataset(path: AnyPath) -> bool:
    """A folder that lists its own files."""
    return is_result(path) or is_saved_dataset(path) or is_read_by_log(path)


def _in_order(paths: Iterable[AnyPath]) -> list[AnyPath]:
    return sorted(set(paths), key=lambda one: natural_order(str(one)))


def _is_of_parts(folder: AnyPath) -> bool:
    """As Spark writes `events.parquet/` and `lang=de/`."""
    return bool(format_by_name(folder.name)) or is_partition(folder.name)


class TableLister:
    def __init__(self, options: FileOptions) -> None:
        self._file_format = options.file_format
        self.sieve = Sieve(bool(options.file_format or options.delimiter))

    def among(self, matches: list[AnyPath], pattern: AnyPath, base: AnyPath) -> list[AnyPath]:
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
        if not matches_inside_folders(pattern):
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

    def splits_in(self, folder: AnyPath) -> FilesBySplit:
        """The files, or the one whole dataset, of each split in a folder."""
        if is_whole_dataset(folder):
            return {DEFAULT_SPLIT: [folder]}
        if names := saved_split_names(folder):
            return {name: [folder / name] for name in names}
        return self.by_card(folder, configs_in(folder)) or self.by_layout(folder)

    def by_layout(self, folder: AnyPath) -> FilesBySplit:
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

    def by_card(self, folder: AnyPath, configs: list[CardConfig]) -> FilesBySplit:
        """Those of the default config. Empty if the card lists no file that is here."""

        def files_of(patterns: list[str]) -> list[AnyPath]:
            each = (self.among(matches_of(folder / one), folder / one, folder) for one in patterns)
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
                splits = self.by_layout(folder)
                # Where each config is a folder of one split, those have always been loaded as splits.
                if {name: set(files) for name, files in splits.items()} == present:
                    return splits
            self.sieve.left_out.clear()
        defaults = [one.name for one in configs if one.is_default and one.name in present]
        if not defaults and len(present) > 1:
            raise no_default(folder, list(present))
        listed = {file for files in present.values() for file in files}
        others = (
            one
            for one in _in_order(folder.glob("**/*"))
            if one not in listed and _is_visible_data(one, folder)
        )
        self.sieve.leave_out("no config in README.md lists it", others)
        return {split: files for split, files in found[[*defaults, *present][0]].items() if files}


def _is_visible_data(path: AnyPath, within: AnyPath | None = None) -> bool:
    names = path.parts[len(within.parts) :] if within else [path.name]
    return not any(map(is_hidden, names)) and may_be_data(path) and not path.is_dir()
