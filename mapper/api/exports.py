"""The ways out of a dataset that need only Arrow."""

import secrets

import pyarrow as pa

from ..errors import MapperError, OutputError, SchemaError
from ..fs.errors import writing_to
from ..fs.interface import AnyPath
from ..fs.mapping import spare_mappings
from ..fs.paths import fs_of, real_name
from ..sources.source import Source
from ..values.batches import conform_in_pieces, size_of
from ..values.kinds import contains, is_list_view, plain_type

ROW_GROUP_BYTES = 32 << 20
RESERVED_MAPPINGS = 2000


def to_arrow(source: Source) -> pa.Table:
    files = len(set(source.window(0, source.rows).paths()))
    spare = spare_mappings() if files > 100 else None
    if spare is not None and files > spare - RESERVED_MAPPINGS:
        raise MapperError(
            f"one table would keep {files:,} files mapped, and this process has room for {spare:,} more "
            "(vm.max_map_count). Stream the rows instead, with iter(batch_size) or __arrow_c_stream__, or "
            "call save(path) to gather them into fewer files."
        )
    return pa.Table.from_batches(source.batches(0, source.rows), source.schema)


def to_parquet(source: Source, path: AnyPath) -> None:
    import pyarrow.parquet as pq

    if real_name(path) in map(real_name, source.paths()):
        raise OutputError(
            f"{path} is the dataset's own input, which is never written to. Choose another path."
        )
    schema = pa.schema(map(_for_parquet, source.schema), source.schema.metadata)
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with (
                fs_of(path).replacing(
                    path, durable=True, scratch=path.parent / f".{secrets.token_hex(8)}"
                ) as file,
                pq.ParquetWriter(file, schema) as writer,
            ):
                group, size = [], 0
                for batch in source.batches(0, source.rows):
                    group += conform_in_pieces(batch, schema)
                    if (size := size + size_of(batch)) >= ROW_GROUP_BYTES:
                        writer.write_table(pa.Table.from_batches(group))
                        group, size = [], 0
                writer.write_table(pa.Table.from_batches(group, schema))
        except pa.ArrowNotImplementedError as error:
            raise SchemaError(
                f"Parquet cannot hold these rows: {error}. Use save(path), or remove that column."
            ) from None


def _for_parquet(field: pa.Field) -> pa.Field:
    lacks = contains(field.type, lambda one: pa.types.is_run_end_encoded(one) or is_list_view(one))
    return field.with_type(plain_type(field.type)) if lacks else field
