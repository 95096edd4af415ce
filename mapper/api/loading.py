"""`load`, `load_splits` and `concat`."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..config import Config
from ..errors import InputError, OptionError
from ..fs.errors import reading
from ..fs.interface import AnyPath
from ..fs.paths import absolute, for_user
from ..results.documents import Manifest
from ..results.layout import Layout
from ..sources import huggingface, listing, patterns
from ..sources.files import open_files
from ..sources.index import open_loose, with_media
from ..sources.logged_tables import copy_of_table, is_read_by_log
from ..sources.loose import DEFAULT_SPLIT
from ..sources.names import FILES, MEDIA_KINDS
from ..sources.objects import open_object
from ..sources.options import FileOptions, LoadSettings
from ..sources.partitions import is_partition, partition_of
from ..sources.restore import restore
from ..sources.results import finished_manifest, is_result, result_source
from ..sources.source import Source
from ..sources.table_listing import is_whole_dataset
from ..sources.views.beside import set_beside
from ..sources.views.columns import check_columns, declare
from ..sources.views.joined import join
from ..validation import whole_number
from ..values.declared import declared_schema
from ..values.formats import Format, FormatOptions, checked_format
from .dataset import Dataset
from .split_strings import SplitPart, parts_of
from .splits import Splits


def load(
    source: Any,
    *,
    name: str | None = None,
    split: str | None = None,
    columns: str | Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    partial: bool = False,
) -> Dataset:
    """Open a dataset. Inputs are never written to, and no stored code is run.

    Args:
        source: A path, glob, list of paths, folder or address (`s3://`, `hf://`, `https://` or any of fsspec's) of
            Arrow, Parquet, CSV, TSV, JSON, text, `.npy`, tar, image or audio files; a result's folder; a Hugging Face
            dataset or its `save_to_disk` folder; a `pa.Table`, a DataFrame, a list of dicts, a dict of columns or
            a generator of dicts; or anything with `__arrow_c_stream__`.
        name: Which config to open, of those in the folder's README.md.
        split: Which split to open, where `source` has several. It may read "train[:10%]" or "train+test".
        columns: Keep only these.
        schema: Types or features for some or all columns. Values must convert exactly.
        file_format: "arrow", "parquet", "csv", "tsv", "json", "jsonl", "txt", "npy", "tar", "image" or "audio", where
            names do not say or a folder has several. "files" makes a row of each file.
        encoding: That of CSV, JSON and text files, such as "cp1251".
        delimiter: That of CSV files. Nothing is then guessed: the first line is the header, and the others are rows.
        partial: Of a job that is running, failed or killed, the rows finished so far. They stay as they are.
    """
    options = FileOptions(declared_schema(schema), file_format, encoding, delimiter)
    return _Loader(None, columns, options, partial, name).one(source, split)


@reading()
def load_splits(
    source: Any,
    *,
    name: str | None = None,
    columns: str | Sequence[str] | None = None,
    schema: pa.Schema | Mapping[str, Any] | None = None,
    file_format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
) -> Splits:
    """Open every split of a folder, of files named by split, or of a mapping from names to sources."""
    options = FileOptions(declared_schema(schema), file_format, encoding, delimiter)
    loader = _Loader(None, columns, options, config_name=name)
    splits = loader.splits(source, by_names=True)
    return Splits({split: loader.finish(loader.open(one)) for split, one in splits.items()})


def concat(datasets: Iterable[Any], axis: int = 0) -> Dataset:
    """A view of several datasets' rows end to end, or with `axis=1`, of their columns side by side.

    End to end, columns match by name, and widen as in `map`.
    """
    combine = set_beside if whole_number("axis", axis, 0, 1) else join
    parts = loaded_list(datasets, "concat")
    formats = {(part._format, part._options) for part in parts}
    format, options = formats.pop() if len(formats) == 1 else ("python", FormatOptions())
    if any(part._transform != parts[0]._transform or (axis and part._transform) for part in parts):
        raise OptionError("the datasets' transforms would be lost. Call with_transform after concat.")
    source = combine([part._source for part in parts])
    cache_dir = next(filter(None, (part._cache_dir for part in parts)), None)
    return Dataset(source, format, options=options, transform=parts[0]._transform, cache_dir=cache_dir)


def loaded_list(datasets: Iterable[Any], call: str) -> list[Dataset]:
    if isinstance(datasets, Dataset | Mapping | str) or not (parts := [load(one) for one in datasets]):
        raise OptionError(f"{call} takes a list of one or more datasets.")
    return parts


def inputs_of(dataset: Any, config: Config) -> dict[str | None, tuple[Source, Format, FormatOptions]]:
    """A job's input, or each of its splits."""
    loader = _Loader(config, None, FileOptions())
    parts = dict(dataset) if is_splits(dataset) else {None: dataset}
    opened = {split: loader.one(one, None) for split, one in parts.items()}
    if any(one._transform for one in opened.values()):
        raise InputError(
            "the dataset has a transform, which a job would not apply. Call with_transform on the result, and pass "
            "dataset.with_format(None)."
        )
    return {split: (one._source, one._format, one._options) for split, one in opened.items()}


def open_result(
    folder: AnyPath,
    manifest: Manifest,
    settings: LoadSettings,
    format: Format = "python",
    job_input: Source | None = None,
    is_from_pool: bool = False,
) -> Dataset:
    # The same source whether or not `path` has been used, for the sake of a function that captures it.
    source = result_source(folder, manifest, settings, prefers_layers=is_from_pool)
    cache_dir = settings.cache_dir if is_from_pool else None
    if not manifest.failures:
        return Dataset(source, format, for_user(folder), cache_dir=cache_dir)
    description = manifest.job.input.source

    def open_input() -> Source:
        return job_input or restore(description, Layout(folder).inputs, settings)

    return Dataset(
        source, format, for_user(folder), manifest.failures, open_input=open_input, cache_dir=cache_dir
    )


def is_splits(source: Any) -> bool:
    parts = list(source.values()) if isinstance(source, Mapping) else []
    return bool(parts) and all(
        isinstance(one, Dataset) or huggingface.is_dataset(one) or huggingface.is_iterable_dataset(one)
        for one in parts
    )


def _as_paths(source: Any) -> list[Any] | None:
    names = source if isinstance(source, list | tuple) and source else [source]
    return list(names) if all(isinstance(name, str | os.PathLike | AnyPath) for name in names) else None


class _AmbientSettings:
    """Those of the variables and `mapper.toml`, read only if the source turns out to need them."""

    @cached_property
    def _config(self) -> Config:
        return Config()

    @property
    def cache_dir(self) -> Path:
        return self._config.cache_dir

    @property
    def progress(self) -> bool:
        return self._config.progress


@dataclass
class _Loader:
    config: Config | None
    columns: str | Sequence[str] | None
    options: FileOptions
    partial: bool = False
    config_name: str | None = None

    @cached_property
    def _settings(self) -> LoadSettings:
        return self.config or _AmbientSettings()

    @reading()
    def one(self, source: Any, split: str | None) -> Dataset:
        if split is self.config_name is None and isinstance(source, Mapping) and not is_splits(source):
            return self.finish(self.open(source))  # Columns, even if their values are paths.
        splits = self.splits(source, by_names=split is not None)
        if split is None and len(splits) > 1:
            raise InputError(
                f"the source has the splits {list(splits)}. Choose one with split=, or use load_splits."
            )
        parts = [SplitPart(next(iter(splits)))] if split is None else parts_of(split, splits)
        opened = cache(lambda name: self.open(splits[name]))
        if parts != [SplitPart(parts[0].name)]:
            return self.finish(
                concat(opened(one.name).select(one.rows_of(len(opened(one.name)))) for one in parts)
            )
        dataset, listed = self.finish(opened(parts[0].name)), splits[parts[0].name]
        is_whole = (
            isinstance(listed, listing.Listed)
            and len(listed.given) == len(splits) == 1
            and self.columns is self.config_name is None
            and not len(self.options.declared)
        )
        if is_whole and not self.partial and dataset._path is None and (path := listed.given[0]).exists():
            dataset._path = for_user(absolute(path))
        return dataset

    def splits(self, source: Any, *, by_names: bool) -> dict[str, Any]:
        """A folder always shows its splits. Files that the user named do so only when asked."""
        if self.config_name is not None and _as_paths(source) is None:
            raise OptionError("name= picks a config of a folder's README.md, and this source is no folder.")
        if isinstance(source, Mapping) and (
            is_splits(source) or (source and all(map(_as_paths, source.values())))
        ):
            return {str(name): one for name, one in source.items()}
        if (names := _as_paths(source)) is None:
            return {DEFAULT_SPLIT: source}
        return dict(listing.listed_splits(names, self.options, by_names=by_names, config=self.config_name))

    def open(self, source: Any) -> Dataset:
        if isinstance(source, Dataset):
            return self._declared(source)
        if huggingface.is_dataset(source):
            rows, format, options = huggingface.open_dataset(source, self._open_plain)
            return self._declared(Dataset(rows, checked_format(format), options=options))
        if isinstance(source, listing.Listed):
            return self._open_listed(source)
        if (names := _as_paths(source)) is None:
            return Dataset(open_object(source, self.options.declared, self._settings))
        return self._open_listed(self._only_split(names))

    def _only_split(self, names: list[Any]) -> listing.Listed:
        splits = listing.listed_splits(names, self.options, by_names=False)
        if len(splits) > 1:
            raise InputError(f"{names[0]} has the splits {list(splits)}. Load it on its own, with split=.")
        return next(iter(splits.values()))

    def _open_listed(self, listed: listing.Listed) -> Dataset:
        if listed.loose or listed.is_metadata:
            return self._declared(Dataset(self._open_loose(listed)))
        parts: list[Dataset] = []
        for is_folder, paths in groupby(self._partitions_opened(listed.paths), patterns.is_folder):
            if is_folder:
                parts += map(self._open_folder, paths)
            else:
                parts.append(Dataset(self._open_tables(list(paths), listed.depth, self.options)))
        return parts[0] if len(parts) == 1 else concat(parts)

    def _open_loose(self, listed: listing.Listed) -> Source:
        if listed.loose:
            return open_loose(listed.loose, self._settings)
        kind = self.options.file_format if self.options.file_format in MEDIA_KINDS else None
        options = dataclasses.replace(self.options, file_format=None) if kind else self.options
        table = self._open_tables(listed.paths, listed.depth, options)
        return with_media(table, listed.paths, kind, self._settings)

    def _open_tables(self, files: list[AnyPath], depth: int, options: FileOptions) -> Source:
        partitions = [partition_of(file, depth) for file in files]
        return open_files(list(map(str, files)), options, self._settings, partitions)

    def _partitions_opened(self, paths: list[AnyPath]) -> Iterator[AnyPath]:
        """Their files are opened together, since all the values of a partition column decide its type."""
        for path in paths:
            is_one = is_partition(path.name) and patterns.is_folder(path) and not is_whole_dataset(path)
            yield from self._only_split([path]).paths if is_one else [path]

    def _open_folder(self, path: AnyPath) -> Dataset:
        folder = absolute(path)
        if self.options.file_format == FILES:  # Even a result is then mere files.
            return self._open_listed(self._only_split([folder]))
        if is_result(folder):
            if self.partial and (so_far := self._rows_so_far(folder)) is not None:
                return self._declared(so_far)
            return self._declared(open_result(folder, finished_manifest(folder), self._settings))
        if huggingface.is_saved_dataset(folder):
            rows, format, options = huggingface.open_saved(folder, self._open_plain)
            return self._declared(Dataset(rows, checked_format(format), for_user(folder), options=options))
        if is_read_by_log(folder):
            return self._declared(
                Dataset(self._open_plain([str(copy_of_table(folder, self._settings.cache_dir))]))
            )
        return self._open_listed(self._only_split([folder]))

    def _rows_so_far(self, folder: AnyPath) -> Dataset | None:
        from .partial import read_unfinished  # A worker that loads a dataset need not import this.

        return read_unfinished(
            folder, self._settings, lambda job: Dataset(job.snapshot(), failures=job.failures)
        )

    def _open_plain(self, paths: list[str]) -> Source:
        return open_files(paths, FileOptions(), self._settings)

    def _declared(self, dataset: Dataset) -> Dataset:
        source = declare(dataset._source, self.options.declared)
        return dataset if source is dataset._source else dataset._view(source)

    def finish(self, dataset: Dataset) -> Dataset:
        check_columns(self.options.declared.names, dataset.schema, "schema=")
        if self.columns is None:
            return dataset
        return dataset.select_columns(dataset._named(self.columns, "columns="))
