"""The dataset that `load` and every job return."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ..errors import Failure, OptionError, suggest
from ..fs.paths import writable_path
from ..sources.source import Source
from ..sources.views.columns import Projection, check_columns, declare, has_layers
from ..sources.views.rows import Selection
from ..stored import stored
from ..validation import whole_number
from ..values.batches import cut
from ..values.declared import declared_schema
from ..values.embedding import exported, exported_schema, in_pieces, outside_bytes
from ..values.features import feature_of
from ..values.formats import NO_OPTIONS, TABLE_FORMATS, Format, FormatOptions, checked_format
from ..values.metadata import tagged_fields
from . import exports
from .column import Column
from .formatter import Formatter
from .indices import checked_index, checked_indices, permutation, split_sizes
from .methods import JobMethods
from .sheet import Failures, Sheet
from .splits import Splits
from .transform import Transform, TransformFormatter

if TYPE_CHECKING:
    from .history import HistoryStep

ROWS_IN_REPR = 3
DECODED_ROWS = 1024
DECODED_BYTES = 1 << 20


class Dataset(JobMethods):
    """Rows on disk or in memory, read on demand. Get one from `mapper.load` or from a `Pool`.

    A dataset never changes: it gives the rows that it was opened with, or raises.
    """

    def __init__(
        self,
        source: Source,
        format: Format = "python",
        path: Path | str | None = None,
        failures: Sequence[Failure] = (),
        options: tuple[Any, ...] = NO_OPTIONS,
        transform: Transform | None = None,
        open_input: Callable[[], Source] | None = None,
        cache_dir: Path | None = None,
    ) -> None:
        """`cache_dir` is that of the pool that made the rows."""
        self._cache_dir = cache_dir
        self._source = source
        self._format = format
        self._path = path
        self._failures = tuple(failures)
        self._options = FormatOptions(*options)
        self._transform, self._open_input = transform, open_input
        self._formatter = (
            TransformFormatter(source.schema, transform)
            if transform
            else Formatter(source.schema, format, self._options)
        )

    @property
    def schema(self) -> pa.Schema:
        """The Arrow schema."""
        return self._source.schema

    @property
    def features(self) -> dict[str, Any]:
        """Each column's feature, or else its Arrow type. Features inside one are in a list or a dict."""
        return {name: feature_of(field) for name, field in tagged_fields(self.schema).items()}

    @property
    def column_names(self) -> list[str]:
        """The columns' names, in order."""
        return list(self.schema.names)

    @property
    def num_rows(self) -> int:
        """The same as `len(dataset)`."""
        return len(self)

    @property
    def path(self) -> Path | str | None:
        """The folder or file that the dataset is the whole of, or its address in a store. None for a view.

        A cached result is written out as plain shards when this is first used.
        """
        if isinstance(self._path, Path) and has_layers(self._source):
            from ..coordinator.flattening import flatten

            flatten(self._path)
        return self._path

    @property
    def history(self) -> list[HistoryStep]:
        """The jobs that made these rows, oldest first."""
        from .history import history_of

        return history_of(self._source)

    @property
    def failures(self) -> list[Failure]:
        """The input rows that `on_error="skip"` left out, in row order. The list shows their inputs."""
        return Failures(self._failures, self._open_input)

    def __len__(self) -> int:
        return self._source.rows

    def __getitem__(self, key: int | slice | str | Iterable[int]) -> Any:
        """A row for an index, a dict of columns for a slice or a list of indices, a lazy column for a name."""
        if type(key) is not int:
            if isinstance(key, str) and self._transform:
                return Column(self, key)  # The transform may make this column of the others.
            if isinstance(key, str):
                if key not in self.column_names:
                    raise KeyError(f"there is no column {key!r}. {suggest(key, self.column_names)}")
                shown = self._options._replace(plain=self._options.plain + self._options.hidden, hidden=())
                return Column(self.select_columns([key])._shown_with(shown), key)
            if isinstance(key, slice) and (rows := range(len(self))[key]).step == 1:
                return self._formatter.table(self._source.table(rows.start, max(rows.start, rows.stop)))
            if isinstance(key, slice) or (isinstance(key, Iterable) and getattr(key, "ndim", None) != 0):
                indices = checked_indices(rows if isinstance(key, slice) else key, len(self))
                return self._formatter.table(pa.Table.from_batches(self._source.take(indices), self.schema))
        return self._formatter.row(self._source, checked_index(key, self._source.rows))

    def __getitems__(self, indices: Iterable[int]) -> list[Any]:
        """The rows at these indices. A torch `DataLoader` fetches each batch through this."""
        batches = self._source.take(checked_indices(indices, len(self)))
        if isinstance(self._formatter, TransformFormatter):
            return self._formatter.together(batches)
        return list(itertools.chain.from_iterable(map(self._formatter.rows, batches)))

    def __iter__(self) -> Iterator[Any]:
        for batch in self._pieces():
            yield from self._formatter.rows(batch)

    def iter(self, batch_size: int) -> Iterator[Any]:
        """The rows in batches, each as `dataset[a:b]` gives it. The last may be shorter."""
        batch_size = whole_number("batch_size", batch_size, 1)
        return (self[start : start + batch_size] for start in range(0, len(self), batch_size))

    def _pieces(self) -> Iterator[pa.RecordBatch]:
        for batch in self._source.batches(0, len(self)):
            yield from cut(batch, DECODED_ROWS, DECODED_BYTES)

    def _values(self, name: str) -> Iterator[Any]:
        for batch in self._pieces():
            if self._transform:
                yield from (row[name] for row in self._formatter.rows(batch))
            elif self._format in TABLE_FORMATS:
                for piece in in_pieces(batch, outside_bytes(batch)):
                    yield from self._formatter.table(pa.Table.from_batches([piece]))[name]
            else:
                yield from self._formatter.values(name, batch[name])

    def with_format(self, format: Format | None) -> Dataset:
        """The same rows as `"python"` (or None), `"numpy"`, `"torch"`, `"arrow"`, `"pandas"` or `"polars"`."""
        return self._shown_as(checked_format(format))

    def with_transform(self, transform: Transform | None) -> Dataset:
        """The same rows, passed through `transform` as they are read, in place of any format or earlier transform.

        It takes and returns a dict of columns. Views keep it, exports write the rows without it, and jobs refuse it.
        """
        if transform is not None and not callable(transform):
            raise OptionError(
                f"with_transform takes a function of a batch, not a {type(transform).__name__}."
            )
        return self._shown_as("python", transform=transform)

    def show(self, n: int = 8) -> None:
        """Draw the first `n` stored rows: with thumbnails, players and label names in a notebook, or else as text."""
        Sheet.of_first(self._source, self._format, whole_number("n", n, 0)).show()

    def _view(self, source: Source) -> Dataset:
        return Dataset(
            source, self._format, options=self._options, transform=self._transform, cache_dir=self._cache_dir
        )

    def _shown_as(self, format: Format, **how: Any) -> Dataset:
        return Dataset(
            self._source,
            format,
            failures=self._failures,
            open_input=self._open_input,
            cache_dir=self._cache_dir,
            **how,
        )

    def _shown_with(self, options: FormatOptions) -> Dataset:
        return (
            self
            if options == self._options
            else self._shown_as(self._format, path=self._path, options=options)
        )

    def select(self, indices: Iterable[int]) -> Dataset:
        """A view of the rows at these indices, in this order. They may repeat."""
        if not (
            isinstance(indices, range) and all(0 <= end < len(self) for end in (*indices[:1], *indices[-1:]))
        ):
            return self._view(Selection(self._source, checked_indices(indices, len(self))))
        return self._view(Selection(self._source, indices))

    def shuffle(self, seed: int | None = None) -> Dataset:
        """A view of the rows in random order: for a given seed, the order that `datasets` gives."""
        return self._view(Selection(self._source, permutation(len(self), seed)))

    def sort(self, columns: str | Sequence[str], reverse: bool | Sequence[bool] = False) -> Dataset:
        """A view of the rows in the order of these columns. Equal rows keep theirs, and nulls come last.

        `reverse` is for all the columns, or a list with one for each.
        """
        from ..config import Config
        from .orders import in_order

        config = Config(cache_dir=self._cache_dir) if self._cache_dir else Config()
        return self._view(in_order(self._source, columns, reverse, config))

    def for_rank(self, rank: int, world_size: int, seed: int | None = None, start: int = 0) -> Dataset:
        """A view of one rank's rows: from place `start` of the order, every `world_size`-th.

        The order is that of `shuffle(seed)`, or without a seed the rows' own. All ranks get as many rows, and the
        few that are over are left out. To resume, on any number of ranks, `start` is the rows that all have had.
        """
        world_size = whole_number("world_size", world_size, 1)
        rank, start = (
            whole_number("rank", rank, 0, world_size - 1),
            whole_number("start", start, 0, len(self)),
        )
        own = slice(start + rank, len(self) - (len(self) - start) % world_size, world_size)
        if seed is None:
            return self.select(range(len(self))[own])
        return self._view(Selection(self._source, permutation(len(self), seed)[own].copy()))

    def shard(self, num_shards: int, index: int) -> Dataset:
        """A view of one of `num_shards` runs of consecutive rows, whose lengths differ by at most one."""
        num_shards = whole_number("num_shards", num_shards, 1)
        index = whole_number("index", index, 0, num_shards - 1)
        rows, longer_shards = divmod(len(self), num_shards)
        start = index * rows + min(index, longer_shards)
        return self.select(range(start, start + rows + (index < longer_shards)))

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        *,
        shuffle: bool = True,
        seed: int | None = None,
    ) -> Splits:
        """Views named "train" and "test". A size is a number of rows, or a share; by default a quarter is test."""
        train, test = split_sizes(len(self), train_size, test_size)
        if not shuffle:
            return Splits(train=self.select(range(train)), test=self.select(range(train, train + test)))
        shuffled = self.shuffle(seed)
        return Splits(train=shuffled.select(range(test, test + train)), test=shuffled.select(range(test)))

    def _named(self, names: str | Iterable[str], argument: str) -> list[str]:
        names = [names] if isinstance(names, str) else list(names)
        check_columns(names, self.schema, argument)
        return names

    def select_columns(self, names: str | Iterable[str]) -> Dataset:
        """A view of these columns, in this order."""
        return self._view(
            Projection(self._source, {name: name for name in self._named(names, "select_columns")})
        )

    def remove_columns(self, names: str | Iterable[str]) -> Dataset:
        """A view without these columns."""
        removed = self._named(names, "remove_columns")
        return self.select_columns([name for name in self.column_names if name not in removed])

    def rename_columns(self, names: Mapping[str, str]) -> Dataset:
        """A view with each old name replaced by its new one."""
        self._named(names, "rename_columns")
        renamed = {name: names.get(name, name) for name in self.column_names}
        if len(set(renamed.values())) < len(renamed) or not all(
            isinstance(new, str) for new in names.values()
        ):
            raise OptionError(
                f"the columns would be named {list(renamed.values())}. Give each its own string."
            )
        return self._view(Projection(self._source, renamed))._shown_with(self._options.renamed(renamed))

    def cast_column(self, name: str, feature: Any) -> Dataset:
        """A view with this column as a feature or an Arrow type. Its values must convert exactly, as they are read."""
        self._named([name], "cast_column")
        return self._view(declare(self._source, declared_schema({name: feature}), ends_features=True))

    def to_arrow(self) -> pa.Table:
        """All the rows as a table. Over Arrow files and results it copies nothing. Media get their bytes."""
        return exports.to_arrow(self._source)

    def to_pandas(self) -> Any:
        """All the rows as a DataFrame, in memory."""
        return Formatter((table := self.to_arrow()).schema, checked_format("pandas")).table(table)

    def to_hf(self) -> Any:
        """A Hugging Face dataset with these rows and features. It maps a result's shards, and copies the rest."""
        from ..config import Config
        from .to_huggingface import export

        theirs = export(self._source, self._format, self._options, self._cache_dir or Config().cache_dir)
        return theirs.with_transform(self._transform) if self._transform else theirs

    def to_parquet(
        self,
        path: str | os.PathLike[str],
        max_file_size: str | int | None = None,
        compression: str | None = "snappy",
    ) -> None:
        """Write one Parquet file, a row group at a time. It takes the place of `path` only when whole.

        With `max_file_size`, such as "500MB", `path` is a folder of files named as on the Hub. Workers write them,
        and the same call goes on if it was stopped. `compression` may be "zstd", "gzip", "brotli", "lz4" or None too.
        """
        exports.to_parquet(self._source, writable_path(path), max_file_size, compression)

    def save(self, path: str | os.PathLike[str]) -> Dataset:
        """Write the rows as a result's folder, and open that. Like a job, it resumes if stopped."""
        from .saving import save  # A worker that only reads a dataset need not import the coordinator.

        return Dataset(
            *save(self._source, self._format, path),
            options=self._options,
            transform=self._transform,
            cache_dir=self._cache_dir,
        )

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Stream the rows to Polars, DuckDB or any other reader of Arrow."""
        batches = exported(self._source.batches(0, len(self)), self.schema)
        return pa.RecordBatchReader.from_batches(exported_schema(self.schema), batches).__arrow_c_stream__(
            requested_schema
        )

    def __reduce__(self) -> tuple[Any, ...]:
        # Without them where they say nothing, so that a function which captures a dataset keeps its identity.
        more: list[Any] = []
        if self._transform:
            more = [tuple(self._options), self._transform]
        elif self._options != NO_OPTIONS:
            more = [tuple(self._options)]
        return new_dataset, (self._source, self._format, self._path, self._failures, *more)

    def __repr__(self) -> str:
        return Sheet.of_first(self._source, self._format, ROWS_IN_REPR).by_column()

    def _repr_html_(self) -> str:
        return Sheet.of_first(self._source, self._format, ROWS_IN_REPR)._repr_html_()


@stored
def new_dataset(*arguments: Any) -> Dataset:
    return Dataset(*arguments)
