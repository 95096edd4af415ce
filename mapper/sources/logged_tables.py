"""Delta, Iceberg and Hudi tables. Their log says which files count, so each is read by its own library."""

import importlib.util
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from ..errors import InputError, MapperError
from ..fs.interface import AnyPath
from ..fs.paths import absolute
from ..results.converted import converted_path, make_once
from ..warning import warn
from .names import natural_order
from .partitions import is_partition
from .streams import write_stream

_Rows = tuple[pa.Schema, Iterable[pa.RecordBatch]]


def _read_delta(folder: AnyPath, _log: list[AnyPath]) -> _Rows:
    from deltalake import DeltaTable

    table = DeltaTable(str(folder))
    protocol = table.protocol()
    if protocol.min_reader_version == 2 or {"deletionVectors", "columnMapping"} & {
        *(protocol.reader_features or ())
    }:
        reader = pa.RecordBatchReader.from_stream(table.scan())  # It keeps no order.
        return reader.schema, reader
    dataset, added = table.to_pyarrow_dataset(), pa.table(table.get_add_actions())
    times = dict(zip(added["path"].to_pylist(), added["modification_time"].to_pylist(), strict=True))
    times = {path.rpartition("/")[2]: time for path, time in times.items()}
    files = sorted(dataset.get_fragments(), key=lambda one: (times[one.path.rpartition("/")[2]], one.path))
    return dataset.schema, (batch for one in files for batch in one.to_batches(schema=dataset.schema))


def _read_iceberg(folder: AnyPath, log: list[AnyPath]) -> _Rows:
    from pyiceberg.table import StaticTable

    has_hint = (folder / "metadata" / "version-hint.text").exists()
    reader = StaticTable.from_metadata(str(folder if has_hint else log[-1])).scan().to_arrow_batch_reader()
    return reader.schema, reader


def _read_hudi(folder: AnyPath, _log: list[AnyPath]) -> _Rows:
    from hudi import HudiTable

    table = HudiTable(str(folder))
    batches = iter(table.read_stream())
    if (first := next(batches, None)) is None:
        return table.get_schema(), ()
    return first.schema, (batch for part in ([first], batches) for batch in part)


class TableKind(NamedTuple):
    name: str
    log_folder: str
    log_names: re.Pattern[str]
    package: str
    read: Callable[[AnyPath, list[AnyPath]], _Rows]

    def log_in(self, folder: AnyPath) -> list[AnyPath]:
        log = folder / self.log_folder
        found = [one for one in log.iterdir() if self.log_names.fullmatch(one.name)] if log.is_dir() else []
        return sorted(found, key=lambda one: natural_order(one.name))

    @property
    def is_readable(self) -> bool:
        return importlib.util.find_spec(self.package) is not None

    def caution(self, folder: AnyPath) -> str:
        install = "" if self.is_readable else f"pip install {self.package}, then "
        return (
            f"{folder} is a table of {self.name}, whose loose files may hold deleted and outdated rows. "
            f"To read it by its log: {install}mapper.load({str(folder)!r})."
        )


_DELTA = TableKind(
    "Delta Lake", "_delta_log", re.compile(r"\d{20}\..*(json|parquet)"), "deltalake", _read_delta
)
_ICEBERG = TableKind("Iceberg", "metadata", re.compile(r".+\.metadata\.json"), "pyiceberg", _read_iceberg)
_HUDI = TableKind("Hudi", ".hoodie", re.compile(r"hoodie\.properties|timeline|\d+.*"), "hudi", _read_hudi)


def kind_of_table(folder: AnyPath) -> TableKind | None:
    return next((kind for kind in (_DELTA, _ICEBERG, _HUDI) if kind.log_in(folder)), None)


def is_read_by_log(folder: AnyPath) -> bool:
    """False too where its library is missing and nothing shows that a file is outdated. That gives a warning."""
    if (kind := kind_of_table(folder)) is None:
        return False
    return (
        kind.is_readable
        or kind is _ICEBERG
        or (kind is _DELTA and any(map(_may_remove, kind.log_in(folder))))
    )


def _may_remove(entry: AnyPath) -> bool:
    return entry.suffix != ".json" or re.search(rb'(?m)^\{\s*"remove"', entry.read_bytes()) is not None


def warn_of_tables_around(files: Iterable[AnyPath]) -> None:
    tops = set()
    for folder in map(absolute, {file.parent for file in files}):
        while is_partition(folder.name):
            folder = folder.parent
        tops |= {folder, folder.parent} if folder.name == "data" else {folder}
    for folder in sorted(tops, key=str):
        if kind := kind_of_table(folder):
            warn(kind.caution(folder))


def copy_of_table(folder: AnyPath, cache_dir: Path) -> Path:
    """Its present rows in the cache, written once for each state of its log."""
    kind = kind_of_table(folder)
    assert kind is not None
    if not kind.is_readable:
        raise InputError(
            f"{kind.caution(folder)} To read the loose files all the same, name them with a pattern."
        )
    log = kind.log_in(folder)

    def write(file: BinaryIO) -> None:
        try:
            write_stream(file, *kind.read(folder, log))
        except (MapperError, OSError):
            raise
        except Exception as error:
            raise InputError(f"{kind.package} cannot read the table {folder}: {error}") from error

    state = [(one.name, (found := one.stat()).st_size, found.st_mtime_ns) for one in log]
    return make_once(converted_path(cache_dir, ["table", str(folder), state]), write)
