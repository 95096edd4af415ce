"""The functions of `pack`'s jobs. Each takes a window of documents, and holds a few megabytes of it at a time."""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import InputError
from ..sources.source import Indices, Source
from ..stored import stored
from ..values.buffers import Lengths, from_numbers
from .tokens import Tokens, Values, documents_in, packed_schema

Carried = tuple[list[NDArray[Any]], Lengths]
"""The fields of some `Tokens`, since a stored function may name no class of ours."""

FITTED_TOKENS, FITTED_ROWS = 1 << 20, 128
"""Documents are fitted together until they come to both. One row of each such lot may stay nearly empty."""


def counts_schema(documents: pa.Schema) -> pa.Schema:
    return pa.schema([("count", pa.int64()), ("tail", pa.struct(packed_schema(documents)))])


@stored
def count_tokens(
    window: Source, first_row: int, length: int, separator: Values | None
) -> Iterator[pa.RecordBatch]:
    """How many tokens the window has, and as many of the last as could begin a row."""
    count, tails = 0, list[Tokens]()
    for documents, _ in documents_in(window, first_row):
        count += len(documents) + len(documents.lengths) * (separator is not None)
        enough = int(np.cumsum(documents.lengths[::-1]).searchsorted(length)) + 1
        tails = [
            Tokens.joined([*tails, documents.last_documents(enough).separated(separator)]).last(length - 1)
        ]
    tail = tails[0].as_rows(np.array([len(tails[0])]), packed_schema(window.schema))
    columns = [from_numbers(np.array([count])), tail.to_struct_array()]
    yield pa.RecordBatch.from_arrays(columns, schema=counts_schema(window.schema))


def carried_over(counts: Source, length: int) -> Iterator[Carried]:
    """For each window, the tokens that are left over at its end, and so begin the next one's first row."""
    total, left = 0, list[Tokens]()
    for batch in counts.batches(0, counts.rows):
        for place, count in enumerate(batch["count"].to_pylist()):
            tail = Tokens.of_rows(pa.RecordBatch.from_struct_array(batch["tail"][place : place + 1]))
            rest = Tokens.joined([*left, tail]).last((total := total + count) % length)
            left = [rest]
            yield [column.copy() for column in rest.columns], rest.lengths


@stored
def pack(
    window: Source,
    first_row: int,
    length: int,
    separator: Values | None,
    last: Values | str,
    carried: Mapping[int, Carried],
    rows: int,
) -> Iterator[pa.RecordBatch]:
    """The rows that end in this window. `carried` is by windows' first rows, and `rows` are those of the input."""
    schema = packed_schema(window.schema)
    left = [Tokens(*carried[first_row])] if first_row else []
    for documents, _ in documents_in(window, first_row):
        tokens = documents.separated(separator)
        # Only the row that began earlier is joined, so that the others need not be copied.
        start = min(-sum(map(len, left)) % length, len(tokens))
        if len(begun := Tokens.joined([*left, tokens.between(0, start)])) % length:
            left = [begun]
            continue
        stop = len(tokens) - (len(tokens) - start) % length
        left = [tokens.between(stop, len(tokens))]
        for whole in filter(None, (begun, tokens.between(start, stop))):
            yield whole.as_rows(np.arange(length, len(whole) + 1, length), schema)
    if first_row + window.rows == rows and len(left[0]) and last != "drop":
        yield left[0].as_rows(np.array([len(left[0])]), schema, None if last == "keep" else last, length)


@stored
def pack_whole(
    window: Source, first_row: int, length: int, separator: Values | None, padding: Values | None
) -> Iterator[pa.RecordBatch]:
    """Rows are in the order of their first documents, and the documents of one in their own."""
    schema = packed_schema(window.schema)

    def checked() -> Iterator[Tokens]:
        for documents, rows in documents_in(window, first_row):
            for at in np.flatnonzero(documents.lengths > length - (separator is not None))[:1]:
                more = "" if separator is None else " and a separator"
                raise InputError(
                    f"row {rows[at]} has {documents.lengths[at]:,} tokens{more}, "
                    f"which do not fit in length={length}. Filter or truncate such rows, or pass split=True."
                )
            yield documents.separated(separator)

    for lot in _in_lots(checked(), max(FITTED_TOKENS, FITTED_ROWS * length)):
        homes = _best_fit(np.concatenate([part.lengths for part in lot]), length)
        leaders = np.unique(homes, return_index=True)[1][homes]
        order = np.argsort(leaders, kind="stable")
        fitted, ends_row = Tokens.picked(lot, order), np.diff(leaders[order], append=len(order)) > 0
        yield fitted.as_rows(np.cumsum(fitted.lengths)[ends_row], schema, padding, length)


def _in_lots(parts: Iterable[Tokens], least: int) -> Iterator[list[Tokens]]:
    """Each ends with the document that brings it to `least` tokens, however the documents came."""
    held: list[Tokens] = []
    for part in parts:
        while (wanted := least - sum(map(len, held))) <= len(part):
            ends = np.cumsum(part.lengths)
            end = int(ends[ends.searchsorted(wanted)])
            yield [*held, part.between(0, end)]
            held, part = [], part.between(end, len(part))
        held.append(part)
    if any(held):
        yield held


def _best_fit(lengths: Lengths, room: int) -> Indices:
    """The row of each document. The longest goes first, each into the fullest row that has room for it."""
    count, rows, longest_first = len(lengths), 0, np.argsort(-lengths, kind="stable")
    homes, spaces = [], list[int]()  # A row's space times `count`, plus its number, in order.
    for needed in (lengths[longest_first] * count).tolist():
        if (at := bisect.bisect_left(spaces, needed)) < len(spaces):
            space = spaces.pop(at)
        else:
            space, rows = room * count + rows, rows + 1
        homes.append(space % count)
        if space - needed >= count:
            bisect.insort(spaces, space - needed)
    return np.array(homes)[np.argsort(longest_first)]
