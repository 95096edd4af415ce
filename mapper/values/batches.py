"""Cut and join record batches by their size in bytes."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, islice, pairwise, starmap

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from .buffers import TooLarge, from_numbers, make_batch
from .conform import conform, conform_batch
from .kinds import contains, extension_name, is_encoded, is_list_view, is_view, plain_type
from .place import Place, Unstorable

SLIGHT_BYTES = 1 << 12
SMALL_BATCH_BYTES = 1 << 18
AMPLE_ROWS, AMPLE_BYTES = 2048, 1 << 20
"""Past either, the fixed cost of a batch is slight."""
RUN_BYTES = 8 << 10
"""Of neighbouring rows in one column. From here on, a slice costs less than taking its values."""
LOOSE_BYTES = 64 << 10
"""Less than this is not worth keeping a file mapped for."""
MAX_UNJOINED_PIECES = 256
"""Each may keep a file mapped."""
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def size_of(batch: pa.RecordBatch) -> int:
    try:
        return int(batch.nbytes)
    except pa.ArrowException:
        return int(batch.get_total_buffer_size())


def own_size_of(batch: pa.RecordBatch) -> int:
    """Without its dictionaries, which every slice counts whole, unless they are slight."""
    if (size := batch.get_total_buffer_size()) <= SLIGHT_BYTES:
        return int(size)
    return size_of(batch) - size_of(batch.slice(0, 0))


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


def _is_within(batch: pa.RecordBatch, max_bytes: int) -> bool:
    """Roughly. The whole buffers are far quicker to measure than the parts in use, but shared ones count once."""
    return batch.get_total_buffer_size() <= max_bytes or size_of(batch) <= max_bytes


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


def in_groups(batches: Iterable[pa.RecordBatch], max_rows: int, max_bytes: int) -> Iterator[pa.Table]:
    """The rows in tables that just reach either limit, or stay under twice that."""
    group: list[pa.RecordBatch] = []
    rows = size = 0
    for batch in recut(batches, max_rows, max_bytes):
        group.append(batch)
        rows, size = rows + batch.num_rows, size + own_size_of(batch)
        if rows >= max_rows or size >= max_bytes:
            yield pa.Table.from_batches(group)
            group, rows, size = [], 0, 0
    if group:
        yield pa.Table.from_batches(group)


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
        if len(batches) > 1 and _is_within(batch, SMALL_BATCH_BYTES - 1):
            runs[-1].append(batch)
        else:
            runs += [[batch], []]
    return [joined for run in runs for joined in join_batches(run)]


def coalesce_as_they_come(batches: Iterator[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Each small piece would otherwise keep its file mapped."""
    joined = []
    while group := list(islice(batches, MAX_UNJOINED_PIECES)):
        joined += coalesce(group) if len(group) > 1 else group
    return joined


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


def take_columns(batch: pa.RecordBatch, indices: NDArray[np.int64]) -> list[list[pa.Array]]:
    """Each column's chunks, for indices that ascend. Much text in long runs is left where it lies."""
    share = len(indices) / batch.num_rows
    chunks: dict[int, list[pa.Array]] = {}
    if share * batch.get_total_buffer_size() >= LOOSE_BYTES:
        runs = _runs(indices)
        for index, column in enumerate(batch.columns):
            # Other types cost more to convert by the chunk than to copy.
            if len(runs) == 1 or (
                column.type in _TEXT_TYPES and share * column.get_total_buffer_size() >= RUN_BYTES * len(runs)
            ):
                chunks[index] = list(starmap(column.slice, runs))
    if others := [index for index in range(batch.num_columns) if index not in chunks]:
        copies = take_rows(batch.select(others) if chunks else batch, indices)
        chunks |= {index: [copy.column(place) for copy in copies] for place, index in enumerate(others)}
    return [chunks[index] for index in range(batch.num_columns)]


def _runs(indices: NDArray[np.int64]) -> list[tuple[int, int]]:
    """The start and the length of each run of consecutive numbers."""
    edges = [0, *((indices[1:] - indices[:-1] != 1).nonzero()[0] + 1).tolist(), len(indices)]
    numbers = indices.tolist()
    return [(numbers[start], stop - start) for start, stop in pairwise(edges)]


def _by_runs(batch: pa.RecordBatch, indices: NDArray[np.int64]) -> pa.RecordBatch | None:
    """Arrow takes lists an item at a time, and grows its buffer for text as it goes. Joining slices does neither."""
    least = RUN_BYTES * batch.num_columns * (1 + int(np.count_nonzero(indices[1:] - indices[:-1] != 1)))
    if (
        len(indices) < 2
        or _is_within(batch, least * batch.num_rows // len(indices))
        or any(
            contains(field.type, lambda one: is_encoded(one) or is_view(one) or is_list_view(one))
            for field in batch.schema
        )
    ):
        return None
    runs = _runs(indices)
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
    coded = _columns_with(first.schema, types.is_dictionary)
    pairs = zip(*(_dictionaries(list(map(one.column, coded))) for one in (first, second)), strict=True)
    return all(one.equals(other) for one, other in pairs)


def _columns_with(schema: pa.Schema, test: Callable[[pa.DataType], bool]) -> list[int]:
    return [index for index, type_ in enumerate(schema.types) if contains(type_, test)]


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
    if not (viewed := _columns_with(batch.schema, is_view)):
        return batch
    columns = batch.columns
    for index in viewed:
        place = Place((field := batch.schema.field(index)).name)
        columns[index] = conform(conform(columns[index], plain_type(field.type), place), field.type, place)
    return make_batch(batch.schema, batch.num_rows, columns)
