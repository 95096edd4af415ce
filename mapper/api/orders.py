"""`dedup` and `sort`: views whose row numbers follow from keys, and are kept in the cache."""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from mapper_workers.limits import MemoryGauge

from ..compute.keys import only
from ..config import Config
from ..coordinator.interrupts import StopRequest
from ..corpus.duplicates import distinct_rows
from ..corpus.gathering import Gathering
from ..corpus.keys import HASH_SCHEMA, SIGNATURE_SCHEMA, hash_rows, minhash
from ..corpus.near import dissimilar_rows
from ..errors import OptionError, OutputError, SchemaError
from ..fs.mapping import map_file, release_pages
from ..progress.meter import Meter
from ..results.converted import ORDER_NAME, converted_path, make_once
from ..results.needs import note_use
from ..sources.source import Indices, Source
from ..sources.tracing import identity_of
from ..sources.views.columns import named_columns
from ..sources.views.rows import Selection
from ..values.embedding import media_types
from ..values.kinds import NULL, STRING, kind_of
from ..values.metadata import tagged_fields
from .own_jobs import VERSION, OwnJobs

FEW_ROWS = 1 << 14
"""Their order is found sooner than it is stored."""
SKETCHED_ROWS = 1 << 11
"""In one call, which takes well under a second."""
SHARE_OF_FREE_MEMORY = 0.25
_DIGEST_BYTES = 8


class Dedup(NamedTuple):
    source: Source
    names: list[str]
    near: float | None


def checked_dedup(source: Source, columns: Any, near: Any) -> Dedup:
    if near is not None and not (
        isinstance(near, numbers.Real) and near is not True and 0 < float(near) <= 1
    ):
        raise OptionError(
            f"near={near!r} is not valid: it should be a similarity above 0 and up to 1, such as 0.8."
        )
    names, fields = named_columns(columns, source.schema, "dedup"), tagged_fields(source.schema)
    for name in names if near else ():
        if kind_of(fields[name].type) not in (STRING, NULL):
            raise SchemaError(
                f"near compares texts, and column {name!r} is of type {fields[name].type}. Map it to a text first, "
                "or leave near out."
            )
    return Dedup(source, names, None if near is None else float(near))


def deduplicated(dedup: Dedup, jobs: OwnJobs) -> Source:
    source, names, near = dedup
    if not source.rows:
        return source
    if near is None:
        compared = only(source, sorted(names))
        # To look a row up is to hash it, except that a file is known without being read.
        reuse = bool(media_types(compared.schema)) and "rows"
        published = jobs.publish("dedup", hash_rows, compared, "any_rows", HASH_SCHEMA, reuse=reuse)
    else:
        from rensa import RMinHash

        texts, version = only(source, names), str(RMinHash.ALGORITHM_VERSION)
        published = jobs.publish(
            "dedup",
            minhash,
            texts,
            "any_rows",
            SIGNATURE_SCHEMA,
            version,
            batch_size=SKETCHED_ROWS,
            reuse="rows",
        )
    keys = jobs.opened(published)

    def find(gathering: Gathering) -> Iterator[Indices]:
        return distinct_rows(keys, gathering) if near is None else dissimilar_rows(keys, near, gathering)

    kept = _order_of(keys, ["dedup", near], find, jobs.label("dedup, comparing"), jobs.config, jobs.stop)
    return Selection(source, kept, chosen_by=[keys.describe()])


def in_order(source: Source, columns: Any, reverse: Any, config: Config) -> Source:
    from ..corpus.sorting import check_can_be_ordered, sorted_rows  # Arrow's kernels are slow to import.

    names, fields = named_columns(columns, source.schema, "sort"), tagged_fields(source.schema)
    flags = list(reverse) if isinstance(reverse, Sequence) else [reverse] * len(names)
    if len(flags) != len(names) or not all(isinstance(flag, bool | np.bool_) for flag in flags):
        raise OptionError(
            f"reverse={reverse!r} is not valid: it should be True or False, or one for each column."
        )
    for name in names:
        check_can_be_ordered(fields[name])
    if not source.rows:
        return source
    keys, descending = only(source, names), list(map(bool, flags))
    order = _order_of(
        keys,
        ["sort", descending],
        lambda room: sorted_rows(keys, descending, room),
        "sort",
        config,
        StopRequest(),
    )
    return Selection(source, order)


def _order_of(
    keys: Source,
    recipe: object,
    find: Callable[[Gathering], Iterator[Indices]],
    label: str,
    config: Config,
    stop: StopRequest,
) -> Indices:
    """The numbers are mapped from their file, so they take none of the caller's own memory, and outlast it."""
    keys.check()
    if keys.rows <= FEW_ROWS:
        with _gathering(keys, Meter(label, False), config, stop) as gathering:
            return np.concatenate(list(find(gathering)))

    def write(file: BinaryIO) -> None:
        hasher = xxhash.xxh3_64()
        with _gathering(keys, Meter(label, config.progress), config, stop) as gathering:
            for some in find(gathering):
                hasher.update(data := np.ascontiguousarray(some, "<i8").data)
                file.write(data)
        file.write(hasher.digest())

    path = converted_path(config.cache_dir, [VERSION, recipe, identity_of(keys)]).with_name(ORDER_NAME)
    for _ in range(2):
        stored = map_file(str(make_once(path, write))).buffer
        data = memoryview(stored)[:-_DIGEST_BYTES]
        if xxhash.xxh3_64_digest(data) == bytes(memoryview(stored)[-_DIGEST_BYTES:]):
            release_pages(stored)
            note_use(str(path))
            return np.frombuffer(data, "<i8")
        path.unlink(missing_ok=True)
    raise OutputError(f"{path} is damaged as soon as it is written. Check the disk.")


@contextlib.contextmanager
def _gathering(keys: Source, meter: Meter, config: Config, stop: StopRequest) -> Iterator[Gathering]:
    limit, read = config.memory_limit, 0
    memory_bytes = MemoryGauge().read().available_bytes * SHARE_OF_FREE_MEMORY if limit == "auto" else limit

    def report(rows: int) -> None:
        nonlocal read
        stop.raise_if_set()
        read = min(read + rows, keys.rows)
        if meter.is_due():
            meter.update(read, 0, 0, "" if read < keys.rows else "all keys read")

    meter.start(0, keys.rows, 0)
    with meter.closing(lambda: (read, 0)):
        yield Gathering(config.cache_dir, int(memory_bytes), report)
        keys.check()
