"""The caller's room for working on keys: a little memory at a time, and a scratch file for the rest."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..fs.errors import writing_to

Entries = NDArray[np.uint64]
"""A few numbers in each row."""

USUAL_PART_BYTES = 8 << 20
"""Small ones are sorted within the CPU's cache, in memory that has been used before."""
USUAL_PARTS = 256
"""Beyond this many, parts grow while there is memory: each is read in as many pieces as there are parts."""
MAX_PARTS = 1 << 16
COPIES_OF_A_PART = 8
"""What working on one takes."""


@dataclass(frozen=True)
class Gathering:
    folder: Path
    memory_bytes: int
    report: Callable[[int], None]
    """Is told how many more keys have been read, if any, and may raise to stop the work."""

    def part_bytes(self, total_bytes: int, usual: int = USUAL_PART_BYTES) -> int:
        return min(max(usual, total_bytes // USUAL_PARTS), self.memory_bytes // COPIES_OF_A_PART)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[IO[bytes]]:
        """It has no name, so a kill leaves nothing behind."""
        with writing_to(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                yield file

    def in_parts(self, blocks: Iterable[Entries], most_bytes: int) -> Iterator[Iterator[Entries]]:
        """Entries with the same first number are in one part, in their order.

        A part comes in one piece, unless very many have the same number.
        """
        part_bytes = self.part_bytes(most_bytes)
        runs = _joined(blocks, part_bytes)
        if (run := next(runs, None)) is None:
            return
        if run.nbytes < part_bytes:
            yield iter([run])
            return
        count, width = min(2 * most_bytes // part_bytes, MAX_PARTS), run.shape[1]
        with self.scratch() as file:
            edges = []
            while run is not None:
                edges.append(_write_by_part(run, count, file))
                del run  # Before the next is gathered.
                run = next(runs, None)
            for part in range(count):
                self.report(0)
                yield _joined((_read(file, own[part], own[part + 1], width) for own in edges), part_bytes)


def _joined(blocks: Iterable[Entries], least_bytes: int) -> Iterator[Entries]:
    held: list[Entries] = []
    size = 0

    def taken() -> Entries:
        joined = np.concatenate(held)
        held.clear()
        return joined

    for block in itertools.chain(blocks, [None]):
        if block is not None:
            held.append(block)
            size += block.nbytes
        if size >= (1 if block is None else least_bytes):
            size = 0
            yield taken()


def _write_by_part(entries: Entries, count: int, file: IO[bytes]) -> NDArray[Any]:
    """Returns where in the file each part begins, and where the last ends."""
    parts = (entries[:, 0] % np.uint64(count)).astype(np.uint16)  # So narrow, they are sorted by counting.
    sizes = np.bincount(parts, minlength=count) * entries[0].nbytes
    edges = np.cumsum(np.concatenate([[file.tell()], sizes]))
    file.write(entries.take(np.argsort(parts, kind="stable"), axis=0).data)
    return edges


def _read(file: IO[bytes], start: int, stop: int, width: int) -> Entries:
    file.seek(start)
    return np.frombuffer(file.read(stop - start), np.uint64).reshape(-1, width)
