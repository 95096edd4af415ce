"""The ways out of a dataset that need only Arrow."""

import functools
from typing import Any

import pyarrow as pa

from ..corpus.parquet import Style, in_a_form_that_fits, write_file
from ..errors import MapperError, OptionError, OutputError, suggest
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.mapping import spare_mappings
from ..fs.paths import absolute, real_name
from ..sources.source import Source
from ..values.embedding import exported, exported_schema

CODECS = ("snappy", "zstd", "gzip", "brotli", "lz4", "none")
RESERVED_MAPPINGS = 2000


def room_if_too_little(files: int) -> int | None:
    """How many more files this process can map, if that will not do for so many."""
    spare = spare_mappings() if files > 100 else None
    return spare if spare is not None and files > spare - RESERVED_MAPPINGS else None


def to_arrow(source: Source) -> pa.Table:
    files = len(set(source.window(0, source.rows).paths()))
    if (spare := room_if_too_little(files)) is not None:
        raise MapperError(
            f"one table would keep {files:,} files mapped, and this process has room for {spare:,} more "
            "(vm.max_map_count). Stream the rows instead, with iter(batch_size) or __arrow_c_stream__, or "
            "call save(path) to gather them into fewer files."
        )
    return pa.Table.from_batches(
        exported(source.batches(0, source.rows), source.schema), exported_schema(source.schema)
    )


def to_parquet(source: Source, path: AnyPath, max_file_size: Any, compression: Any) -> None:
    codec = "none" if compression is None else compression.lower() if isinstance(compression, str) else None
    if codec not in CODECS:
        raise OptionError(f"compression={compression!r} is not valid. {suggest(compression, CODECS)}")
    if max_file_size is not None:
        from .parquet_folder import checked_size, to_parquet_folder  # It needs the coordinator.

        return to_parquet_folder(source, absolute(path), checked_size(max_file_size), codec)
    if real_name(path) in map(real_name, source.paths()):
        raise OutputError(
            f"{path} is the dataset's own input, which is never written to. Choose another path."
        )
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        in_a_form_that_fits(functools.partial(write_file, source, path), Style(codec))
    return None
