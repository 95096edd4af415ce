"""Cut and join record batches by their size in bytes."""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from .buffers import TooLarge, from_numbers, make_batch
from .conform import conform, conform_batch
from .kinds import contains, extension_name, is_encoded, is_list_view, is_view, plain_type
from .place import Place, Unstorable

SMALL_BATCH_BYTES = 1 << 18
AMPLE_ROWS, AMPLE_BYTES = 2048, 1 << 20
"""Past either, the fixed cost of a batch is slight."""
RUN_BYTES = 8 << 10
"""Of neighbouring rows in one column. From here on, a slice costs less than taking its values."""
MAX_UNJOINED_PIECES = 256
"""Each may keep a file mapped."""


def size_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:
        return int(batch.get_total_buffer_size())


def rows_within(batch: pa.RecordBatch, max_rows: int, max_bytes: int) -> int:
    """How many of the first rows stay within both limits. At least one."""
    count = min(batch.num_rows, max_rows)
    if count == 1 or size_of(batch.slice(0, count)) <= max_bytes:
        return count
    # Every slice counts the whole of a dictionary; an empty one shows how much that is.
    shared = size_of(batch.slice(0, 0))
    while count > 1 and (size := size_of(batch.slice(0, count)) - shared) > max_bytes:
        count = max(1, min(count // 2, count * max_bytes // size + 1))
    return count


def cut(batch: pa.RecordBatch, max_rows: int, max_bytes: int) -> Iterator[pa.RecordBatch]:
    while batch.num_rows:
        count = rows_within(batch, max_rows, max_bytes)
        yield batch.slice(0, count)
        batch = batch.slice(count)


def recut(batches: Iterable[pa.RecordBatch], max_rows: int, max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Cut those over either limit, and join the small ones until they are ample."""
    run: list[pa.RecordBatch] = []
    run_rows = run_size = 0
    for batch in batches:
        for piece in cut(batch, max_rows, max_bytes):
            run.append(piece)
            run_rows, run_size = run_rows + piece.num_rows, run_size + size_of(piece)
            if run_rows > AMPLE_ROWS or run_size > AMPLE_BYTES or len(run) == MAX_UNJOINED_PIECES:
                joined, run, run_rows, run_size = join_batches(run), [], 0, 0
                yield from joined
    yield from join_batches(run)


def conform_in_pieces(batch: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
    """More than one piece only where the new types cannot hold so many rows together."""
    try:
        return [conform_batch(batch, schema)]
    except TooLarge:
        if batch.num_rows <= 1:
            raise Unstorable("a value is too large for its type. Declare a large type in schema=.") from None
    middle = batch.num_rows // 2
    return conform_in_pieces(batch[:middle], schema) + conform_in_pieces(batch[middle:], schema)


def coalesce(batches: Sequence[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Join runs of small batches, which cost as much to handle as large ones. They share a schema."""
    runs: list[list[pa.RecordBatch]] = [[]]
    for batch in batches:
        if len(batches) > 1 and size_of(batch) < SMALL_BATCH_BYTES:
            runs[-1].append(batch)
        else:
            runs += [[batch], []]
    return [joined for run in runs for joined in join_batches(run)]


def join_batches(run: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    if len(run) < 2:
        return run
    schema = run[0].schema
    is_ordered = any(contains(one.type, lambda t: types.is_dictionary(t) and t.ordered) for one in schema)
    if is_ordered and not all(same_dictionaries(run[0], batch) for batch in run):
        return run  # Merging the dictionaries would invent an order.
    try:
        columns = [pa.concat_arrays([batch.column(index) for batch in run]) for index in range(len(schema))]
    except pa.ArrowException:  # A merged dictionary outgrows its index type, or text passes 2 GB.
        return run
    return [make_batch(schema, sum(batch.num_rows for batch in run), columns)]


def take_rows(batch: pa.RecordBatch, indices: NDArray[np.int64]) -> list[pa.RecordBatch]:
    """A copy, which keeps no page of a mapped file in use."""
    if batch.num_columns:
        try:
            return [_by_runs(batch, indices) or batch.take(from_numbers(indices))]
        except pa.ArrowException:  # Not for every type, and not past 2 GB.
            pass
    return [batch.slice(index, 1) for index in indices.tolist()]


def _by_runs(batch: pa.RecordBatch, indices: NDArray[np.int64]) -> pa.RecordBatch | None:
    """Arrow takes lists an item at a time, and grows its buffer for text as it goes. Joining slices does neither."""
    if len(indices) < 2 or (size := size_of(batch) * len(indices) // batch.num_rows) < RUN_BYTES:
        return None
    breaks = np.flatnonzero(indices[1:] != indices[:-1] + 1) + 1
    if size < RUN_BYTES * batch.num_columns * (len(breaks) + 1) or any(
        contains(field.type, lambda one: is_encoded(one) or is_view(one) or is_list_view(one))
        for field in batch.schema
    ):
        return None
    edges = [0, *breaks.tolist(), len(indices)]
    runs = list(zip(indices[edges[:-1]].tolist(), np.diff(edges).tolist(), strict=True))
    columns = [pa.concat_arrays([column.slice(*run) for run in runs]) for column in batch.columns]
    return make_batch(batch.schema, len(indices), columns)


def reorder(batches: list[pa.RecordBatch], positions: NDArray[np.int64]) -> list[pa.RecordBatch]:
    """The rows at these positions, counted through all the batches."""
    batches = join_batches(batches)
    if len(batches) == 1:
        return coalesce(take_rows(batches[0], positions))
    starts = [0, *accumulate(batch.num_rows for batch in batches)]
    numbers = [bisect.bisect_right(starts, position) - 1 for position in positions.tolist()]
    pairs = zip(numbers, positions.tolist(), strict=True)
    return coalesce([batches[number].slice(position - starts[number], 1) for number, position in pairs])


def same_dictionaries(first: pa.RecordBatch, second: pa.RecordBatch) -> bool:
    pairs = zip(_dictionaries(first.columns), _dictionaries(second.columns), strict=True)
    return all(one.equals(other) for one, other in pairs)


def _dictionaries(arrays: Sequence[pa.Array]) -> Iterator[pa.Array]:
    for array in arrays:
        if types.is_dictionary(array.type):
            yield array.dictionary
        elif not contains(array.type, types.is_dictionary):
            continue
        elif extension_name(array.type):
            yield from _dictionaries([array.storage])
        elif types.is_struct(array.type) or types.is_union(array.type):
            yield from _dictionaries([array.field(index) for index in range(array.type.num_fields)])
        else:
            yield from _dictionaries([array.values])


def with_dictionaries_of(model: pa.RecordBatch, batch: pa.RecordBatch) -> pa.RecordBatch | None:
    """The batch under the model's dictionaries, if they hold its values: a file has one a column."""
    if same_dictionaries(model, batch):
        return batch
    import pyarrow.compute as pc

    columns = list(batch.columns)
    for index, (old, new) in enumerate(zip(model.columns, columns, strict=True)):
        if types.is_dictionary(old.type) and not old.type.ordered and not old.type.value_type.num_fields:
            indices = pc.index_in(new.dictionary, old.dictionary).take(new.indices)
            if indices.null_count == new.indices.null_count:
                columns[index] = pa.DictionaryArray.from_arrays(
                    indices.cast(old.type.index_type), old.dictionary
                )
    adapted = make_batch(batch.schema, batch.num_rows, columns)
    return adapted if same_dictionaries(model, adapted) else None


def compact(batch: pa.RecordBatch) -> pa.RecordBatch:
    """A slice of a view column holds on to, and would write, the text of the whole column."""
    columns = batch.columns
    for index, field in enumerate(batch.schema):
        if contains(field.type, is_view):
            place = Place(field.name)
            columns[index] = conform(
                conform(columns[index], plain_type(field.type), place), field.type, place
            )
    return make_batch(batch.schema, batch.num_rows, columns)
