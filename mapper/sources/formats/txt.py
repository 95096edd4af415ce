"""Plain text: a row for each line, empty ones too."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...values.buffers import from_bytes, make_batch
from ..options import FileOptions
from ..text.file import MAX_RECORD_CHARS, TextFile

BATCH_BYTES = 1 << 20
SCHEMA = pa.schema([("text", pa.string())])


class LineReader:
    def __init__(self, file: TextFile, text_format: str, options: FileOptions) -> None:
        self._file = file

    def drafts(self) -> Iterator[pa.RecordBatch]:
        held, line = bytearray(), 1
        for piece in self._with_plain_ends():
            held += piece
            if len(held) >= BATCH_BYTES and b"\n" in piece:
                end = held.rfind(b"\n") + 1
                yield (batch := _lines_in(bytes(held[:end])))
                line += batch.num_rows
                del held[:end]
            elif len(held) > MAX_RECORD_CHARS + BATCH_BYTES:
                cause = f"it is longer than the limit of {MAX_RECORD_CHARS:,} bytes"
                raise self._file.error(line + held.count(b"\n"), f"{cause}. Pass file_format='files'.")
        if held:
            yield _lines_in(bytes(held).removesuffix(b"\n") + b"\n")

    def _with_plain_ends(self) -> Iterator[bytes]:
        follows_return = False
        for piece in filter(None, self._file.pieces()):
            rest = piece.removeprefix(b"\n") if follows_return else piece
            follows_return = piece.endswith(b"\r")
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def schema(self) -> pa.Schema:
        return SCHEMA

    def finish(self, draft: pa.RecordBatch, schema: pa.Schema) -> list[pa.RecordBatch]:
        return [draft]


def _lines_in(text: bytes) -> pa.RecordBatch:
    lengths = np.diff(np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")), prepend=-1) - 1
    return make_batch(SCHEMA, len(lengths), [from_bytes(pa.string(), lengths, text.replace(b"\n", b""))])
