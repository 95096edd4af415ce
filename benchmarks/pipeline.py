"""The corpus and the five steps of `iterate`, and a plain loop that tells the least that they must do."""

import functools
import itertools
import random
import sysconfig
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import tokenizers

SUFFIXES = (".py", ".pyi", ".txt", ".md", ".rst")
MAX_CHARACTERS = 14_000
ROW_NUMBER_BYTES = 8


def _installed_files():
    library, packages = (Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))
    for root in (library, packages):
        for path in sorted(root.rglob("*")):
            name = path.relative_to(root)
            if path.suffix in SUFFIXES and name.parts[0] != "site-packages" and path.is_file():
                yield str(name), path


def documents(count):
    """Files of the standard library and of this environment, in a seeded order.

    Long ones are cut into several rows, or there would be too few.
    """
    rows = []
    for name, path in _installed_files():
        text = path.read_text("utf-8", errors="replace")
        pieces = (text[start : start + MAX_CHARACTERS] for start in range(0, len(text), MAX_CHARACTERS))
        rows += [{"name": name, "text": piece} for piece in pieces if piece.strip()]
    if len(rows) < count:
        raise SystemExit(f"{count:,} rows are needed, but this environment has {len(rows):,}. Lower --rows.")
    return random.Random(0).sample(rows, count)


def clean(row):
    return {"text": "\n".join(line.rstrip() for line in row["text"].splitlines() if line.strip())}


def score(row, factor):
    return {"score": factor * sum(map(str.isalpha, row["text"])) / len(row["text"])}


def is_good(row, threshold):
    return row["score"] > threshold


def count(row):
    return {"words": len(row["text"].split())}


@functools.cache
def _tokenizer(path):
    return tokenizers.Tokenizer.from_file(path).compile()


def tokenise(batch, tokenizer_file):
    encodings = _tokenizer(tokenizer_file).encode_batch(batch["text"])
    return {"tokens": [np.array(encoding.ids, np.uint16) for encoding in encodings]}


@dataclass(frozen=True)
class Step:
    fn: Callable
    reads: str
    fn_kwargs: dict = field(default_factory=dict)
    is_filter: bool = False
    is_batched: bool = False

    def run(self, pool, dataset):
        options = {"batched": True, "reuse": "rows"} if self.is_batched else {}
        method = pool.filter if self.is_filter else pool.map
        return method(self.fn, dataset, fn_kwargs=self.fn_kwargs, **options)

    def answer(self, value):
        if not self.is_batched:
            return self.fn({self.reads: value}, **self.fn_kwargs)
        return {name: only for name, [only] in self.fn({self.reads: [value]}, **self.fn_kwargs).items()}


def steps(tokenizer_file, factor, threshold):
    return [
        Step(clean, "text"),
        Step(score, "text", {"factor": factor}),
        Step(is_good, "score", {"threshold": threshold}, is_filter=True),
        Step(count, "text"),
        Step(tokenise, "text", {"tokenizer_file": tokenizer_file}, is_batched=True),
    ]


@dataclass(frozen=True)
class Least:
    """The rows whose input a step has not had before, the size of their answers, and what one row costs."""

    rows: int
    bytes: int
    seconds_a_row: float


class PlainLoop:
    """Computes every row afresh, and remembers only which values each version of a step was given."""

    def __init__(self):
        self._given = defaultdict(Counter)

    def run(self, steps, rows):
        """The last step's rows, and the least for each step."""
        leasts = []
        for step in steps:
            values = [row[step.reads] for row in rows]
            started = time.perf_counter()
            answers = [step.answer(value) for value in values]
            seconds = time.perf_counter() - started
            new = list(itertools.compress(answers, self._are_new(step, values)))
            if step.is_filter:
                rows, size = list(itertools.compress(rows, answers)), ROW_NUMBER_BYTES * sum(new)
            else:
                rows = [row | answer for row, answer in zip(rows, answers, strict=True)]
                size = pa.Table.from_pylist(new).nbytes
            leasts.append(Least(len(new), size, seconds / len(values)))
        return rows, leasts

    def _are_new(self, step, values):
        """A stored answer serves one row of a job, so copies of a value are counted."""
        earlier, now = self._given[step.fn, tuple(step.fn_kwargs.items())], Counter()
        are_new = []
        for value in values:
            now[value] += 1
            are_new.append(now[value] > earlier[value])
        earlier |= now
        return are_new
