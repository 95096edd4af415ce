"""The ways out of a dataset that need only Arrow."""

import functools
import secrets

import pyarrow as pa

from ..errors import MapperError, OutputError, SchemaError
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.mapping import spare_mappings
from ..fs.paths import fs_of, real_name
from ..sources.source import Source
from ..values.batches import size_of
from ..values.buffers import make_batch
from ..values.embedding import exported, exported_schema
from ..values.features import has_feature
from ..values.metadata import as_hugging_face, features_of, tagged_fields, with_features
from ..values.portable import NeedsPlainer, portable_schema, to_portable
from ..warning import warn

ROW_GROUP_BYTES = 32 << 20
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


def to_parquet(source: Source, path: AnyPath) -> None:
    if real_name(path) in map(real_name, source.paths()):
        raise OutputError(
            f"{path} is the dataset's own input, which is never written to. Choose another path."
        )
    plainer: set[str] = set()
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        while True:
            try:
                schema = portable_schema(exported_schema(source.schema), plainer)
                return _write_parquet(source, path, _with_features(schema))
            except NeedsPlainer as refusal:
                if refusal.column in plainer:
                    raise
                plainer.add(refusal.column)
            except pa.ArrowNotImplementedError as error:
                raise SchemaError(
                    f"Parquet cannot hold these rows: {error}. Use save(path), or remove that column."
                ) from None


def _with_features(schema: pa.Schema) -> pa.Schema:
    """`datasets` does not know our tags."""
    ours = {
        name: as_hugging_face(field) for name, field in tagged_fields(schema).items() if has_feature(field)
    }
    return with_features(schema, {**ours, **features_of(schema)})


def _write_parquet(source: Source, path: AnyPath, schema: pa.Schema) -> None:
    import pyarrow.parquet as pq

    warn_once = functools.cache(warn)
    scratch = path.parent / f".{secrets.token_hex(8)}"
    with (
        fs_of(path).replacing(path, durable=True, scratch=scratch) as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        group, size = [], 0
        for rows in exported(source.batches(0, source.rows), source.schema, warn_once):
            batch = make_batch(
                schema, rows.num_rows, [to_portable(rows[field.name], field) for field in schema]
            )
            group.append(batch)
            if (size := size + size_of(batch)) >= ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group or not source.rows:
            writer.write_table(pa.Table.from_batches(group, schema))
