"""Random steps of a pipeline. Each is deterministic, and copes with whatever columns it is given."""

import asyncio
import contextlib
import dataclasses
import random
import time
import zlib
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

import mapper

NEW_COLUMNS = ["u", "v", "w"]
LOOKUP_FILES = 3
# Twice the cost below which a row may be run again instead of looked up.
SECONDS_A_ROW = 40e-6


def digest(*values):
    """Differs wherever a function could tell the values apart: 1 from 1.0, or one key order from another."""
    return zlib.crc32(repr(values).encode())


def is_rare(number):
    """True of about two rows of an input, so that an edit often drops them all."""
    return number % 13 == 0


class Values(NamedTuple):
    """A column's values, made from digests; a type to declare for them; the column that they may not fit."""

    make: Callable
    declared: object = None
    overwrites: str | None = None


VALUES = {
    "ints": Values(lambda n: n % 100, pa.int16()),
    "text": Values(lambda n: f"t{n % 50}", pa.large_string(), "text"),
    "rarely float": Values(lambda n: 0.5 if is_rare(n) else n % 9, pa.float32()),
    "mostly None": Values(lambda n: n if is_rare(n) else None, pa.int64()),
    "mostly empty lists": Values(lambda n: [n, None] if is_rare(n) else [], pa.list_(pa.uint32()), "tags"),
    "rarely float items": Values(lambda n: [1, 0.5] if is_rare(n) else [n % 5], None, "tags"),
    "rare field": Values(lambda n: {"a": n % 5, "z": "z"} if is_rare(n) else {"a": 1}, mapper.Json(), "meta"),
    "fields in any order": Values(
        lambda n: {"a": 1, "b": "b"} if n % 2 else {"b": "c", "a": 2}, None, "meta"
    ),
    "rare nested field": Values(lambda n: [{"p": {"q": 0.5} if is_rare(n) else None}] * (n % 3)),
    "rarely past int8": Values(lambda n: 300 if is_rare(n) else n % 100, pa.int32(), "small"),
    "rarely past float32": Values(lambda n: 0.1 if is_rare(n) else n % 8 / 4, pa.float32(), "ratio"),
    "rarely no label": Values(
        lambda n: 7 if is_rare(n) else n % 3, mapper.ClassLabel(list("01234567")), "label"
    ),
    "categories": Values(lambda n: None if is_rare(n) else f"k{n % 4}", None, "kind"),
    "rarely null": Values(lambda n: None if is_rare(n) else n % 1000, None, "id"),
    "rarely past 2**63": Values(lambda n: 2**63 + n if is_rare(n) else n, pa.uint64()),
    "decimals": Values(lambda n: Decimal("123.456") if is_rare(n) else Decimal(n % 9), pa.decimal128(9, 4)),
    "arrays": Values(lambda n: np.arange(n % 3, dtype=np.float32)),
    "mostly empty arrays": Values(lambda n: np.ones(2, np.int16) if is_rare(n) else np.array([])),
    "matrices": Values(lambda n: np.full((n % 3, 2), n % 7, np.uint8)),
    "rarely a wider scalar": Values(lambda n: np.float64(0.1) if is_rare(n) else np.float32(n % 4)),
    "rarely in conflict": Values(lambda n: "seven" if is_rare(n) else 7),
}


class Captured:
    """What a function closes over. A named tuple's many methods would slow every fingerprint."""

    def __init__(self, job, make, lookup):
        self.first, self.second, self.target = job.first, job.second, job.target
        self.constant, self.make, self.lookup = job.constant, make, lookup

    def digest(self, *values):
        return digest(self.constant, *values)

    def result(self, *values):
        return {self.target: self.make(self.digest(*values))}


def read(row, name):
    """Unlike `get`, does not probe for a column that is there."""
    try:
        return row[name]
    except KeyError:
        return "missing"


def reads_one(row, c, *index):
    return c.result(read(row, c.first), *index)


def reads_two(row, c, *index):
    return c.result(read(row, c.first), read(row, c.second), *index)


def reads_nothing(row, c, *index):
    return c.result(*index)


def reads_more_for_some_rows(row, c, *index):
    value = read(row, c.first)
    return c.result(value, read(row, c.second) if c.digest(value) % 3 == 0 else None, *index)


def probes_with_in(row, c, *index):
    return c.result(read(row, c.first), c.second in row, "extra" in row, *index)


def probes_with_get(row, c, *index):
    return c.result(row.get(c.first), row.get("extra", 0), *index)


def probes_by_key_error(row, c, *index):
    return c.result(read(row, c.first), read(row, "extra"), read(row, "u"), *index)


def lists_the_row(row, c, *index):
    return c.result(read(row, c.first), list(row), *index)


def counts_the_columns(row, c, *index):
    return c.result(read(row, c.first), len(row), *index)


def copies_the_row(row, c, *index):
    return {**row, **c.result(read(row, c.first), *index)}


def reads_a_copy(row, c, *index):
    return c.result(row.copy(), *index)


def assigns(row, c, *index):
    row.update(c.result(read(row, c.first), *index))


def changes_containers_in_place(row, c, *index):
    number = c.digest(read(row, c.first), *index)
    if isinstance(tags := read(row, "tags"), list) and number % 2:
        tags.append(0.5 if is_rare(number) else 1)
    if isinstance(meta := read(row, "meta"), dict) and number % 3:
        meta["z" if is_rare(number) else "b"] = "changed"


def deletes_a_key(row, c, *index):
    result = c.result(read(row, c.first), *index)
    with contextlib.suppress(KeyError):
        del row[c.second]
    return result


def deletes_a_key_of_most_rows(row, c, *index):
    if not is_rare(c.digest(read(row, c.first), *index)):
        row.pop(c.second, None)


def overwrites_some_rows_unread(row, c, *index):
    value = read(row, c.first)
    return c.result(value, *index) if digest(value) % 2 else {}


def overwrites_some_rows_read(row, c, *index):
    value = read(row, c.target)
    return c.result(value, *index) if digest(value) % 2 else {}


def passes_a_value_on(row, c, *index):
    return {c.target: row.get(c.second) if c.digest(read(row, c.first), *index) % 4 else None}


def adds_a_rare_key(row, c, *index):
    value = read(row, c.first)
    return {"rare": True, **c.result(value)} if is_rare(digest(value, *index)) else c.result(value)


def varies_key_order(row, c, *index):
    value = read(row, c.first)
    items = [*c.result(value, *index).items(), ("other", 1)]
    return dict(items if digest(value) % 2 else reversed(items))


def fails_rarely(row, c, *index):
    if is_rare(digest(value := read(row, c.first), c.constant)):
        raise ValueError(f"refused {value!r}")
    return c.result(value, *index)


def reads_a_named_file(row, c, *index):
    return c.result(read(row, c.first), Path(c.lookup).read_text(), *index)


def reads_a_file_for_some_rows(row, c, *index):
    number = c.digest(value := read(row, c.first)) % (2 * LOOKUP_FILES)
    text = Path(f"{c.lookup}{number}.txt").read_text() if number < LOOKUP_FILES else None
    return c.result(value, text, *index)


def draws(row, c, *index):
    return c.result(read(row, c.first), random.random(), np.random.random(), *index)


def keeps_most(row, c, *index):
    return c.digest(read(row, c.first), *index) % 4


def keeps_by_either_column(row, c, *index):
    return c.digest(read(row, c.first), *index) % 2 or c.digest(row.get(c.second)) % 2


def keeps_or_fails(row, c, *index):
    return 1 / (c.digest(read(row, c.first), *index) % 13) < 0.3


def yields_some(row, c, *index):
    value = read(row, c.first)
    for copy in range(c.digest(value) % 3):
        yield {"id": digest(value) % 1000, **c.result(value, copy, *index)}


def repeats_the_row(row, c, *index):
    return [dict(row)] * (c.digest(read(row, c.first), *index) % 3)


def yields_then_fails_rarely(row, c, *index):
    yield {"id": digest(value := read(row, c.first)) % 1000}
    yield fails_rarely(row, c, value, *index)


def plain(value):
    """A value without the marks of its batch, such as the dtype that a null beside it brings."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def column(batch, name):
    """The values of that column, or else of the first."""
    if isinstance(batch, pa.Table):
        return batch[name if name in batch.column_names else 0].to_pylist()
    try:
        return plain(batch[name])
    except KeyError:
        return plain(batch[next(iter(batch))])


def digests(batch, c, *indices):
    return [c.digest(*values) for values in zip(column(batch, c.first), *indices, strict=True)]


def batch_of_values(batch, c, *indices):
    return {c.target: [c.make(number) for number in digests(batch, c, *indices)]}


def batch_that_fails_rarely(batch, c, *indices):
    if any(map(is_rare, digests(batch, c))):
        raise ValueError("refused")
    return batch_of_values(batch, c, *indices)


def batch_that_mixes_its_rows(batch, c, *indices):
    numbers = digests(batch, c, *indices)
    return {c.target: [c.make(number + sum(numbers)) for number in numbers]}


def batch_of_another_length(batch, c, *indices):
    numbers = [number for number in digests(batch, c, *indices) for _ in range(number % 3)]
    return {"id": [number % 1000 for number in numbers], c.target: [c.make(number) for number in numbers]}


def batch_of_numpy(batch, c, *indices):
    return {c.target: (np.array(digests(batch, c, *indices)) % 100).astype(np.int16)}


def batch_of_verdicts(batch, c, *indices):
    return [number % 4 > 0 for number in digests(batch, c, *indices)]


def table_with_a_column(table, c, *indices):
    others = table.select([name for name in table.column_names if name != c.target])
    return others.append_column(c.target, pa.array(digests(table, c, *indices), pa.uint32()))


def table_with_fewer_rows(table, c, *indices):
    return table.filter(pa.array(batch_of_verdicts(table, c, *indices)))


ROW_MAPS = [
    reads_one,
    reads_two,
    reads_nothing,
    reads_more_for_some_rows,
    probes_with_in,
    probes_with_get,
    probes_by_key_error,
    lists_the_row,
    counts_the_columns,
    copies_the_row,
    reads_a_copy,
    assigns,
    changes_containers_in_place,
    deletes_a_key,
    deletes_a_key_of_most_rows,
    overwrites_some_rows_unread,
    overwrites_some_rows_read,
    passes_a_value_on,
    adds_a_rare_key,
    varies_key_order,
    fails_rarely,
    reads_a_named_file,
    reads_a_file_for_some_rows,
    draws,
]
FILTERS = [keeps_most, keeps_by_either_column, keeps_or_fails, batch_of_verdicts]
FLAT_MAPS = [yields_some, repeats_the_row, yields_then_fails_rarely]
ANY_FORMAT = ["python", "numpy", "arrow"]
BATCH_FORMATS = {
    batch_of_values: ANY_FORMAT,
    batch_that_fails_rarely: ["python"],
    batch_that_mixes_its_rows: ANY_FORMAT,
    batch_of_another_length: ["python", "numpy"],
    batch_of_numpy: ["numpy"],
    batch_of_verdicts: ANY_FORMAT,
    table_with_a_column: ["arrow"],
    table_with_fewer_rows: ["arrow"],
}
FUNCTIONS = {one.__name__: one for one in [*ROW_MAPS, *FILTERS, *FLAT_MAPS, *BATCH_FORMATS]}
FAILING = [fails_rarely, keeps_or_fails, yields_then_fails_rarely, batch_that_fails_rarely]
READING_FILES = [reads_a_named_file, reads_a_file_for_some_rows]
RESIZING_BATCHES = [batch_of_another_length, table_with_fewer_rows]


def counted(body, captured, calls, is_batched, input_columns, is_async):
    """`body` as a job's function, which logs how many rows each call is given."""

    def timed(row, *index):
        count = len(column(row, captured.first)) if is_batched else 1
        calls.add(count)
        deadline = time.perf_counter() + count * SECONDS_A_ROW
        while time.perf_counter() < deadline:
            pass
        return body(row, captured, *index)

    def of_columns(*arguments):
        return timed(dict(zip(input_columns, arguments, strict=False)), *arguments[len(input_columns) :])

    fn = of_columns if input_columns else timed

    async def out_of_order(*arguments):
        result = fn(*arguments)
        for _ in range(digest(result) % 3 if isinstance(result, dict) else 0):
            await asyncio.sleep(0)
        return result

    return out_of_order if is_async else fn


@dataclasses.dataclass(frozen=True)
class Job:
    function: str
    values: str
    first: str
    second: str
    target: str
    constant: int
    flags: tuple[str, ...]
    format: str
    batch_size: int | None

    @classmethod
    def random(cls, rng, columns):
        """One that mostly reads some of `columns`."""
        body = rng.choice([*FUNCTIONS.values(), *FILTERS, *READING_FILES, batch_of_values])
        values = rng.choice(list(VALUES))
        overwrites = VALUES[values].overwrites
        # A column of many values leaves few rows rare.
        varied = [name for name in columns if name in ("id", "text")]
        is_batched = body in BATCH_FORMATS
        format_ = rng.choice(BATCH_FORMATS.get(body, ["python"]))
        is_map = body not in FILTERS + FLAT_MAPS
        chances = {
            "with_indices": 0.12,
            "seed": 1 if body is draws else 0.04,
            "async": 0.15,
            "remove_columns": 0.2 * is_map,
            "input_columns": 0.12 * (format_ == "python"),
            "schema": 0.2 * (body not in FILTERS and format_ == "python"),
            "skip": 0.7 if body in FAILING else 0.1,
            "reuse_rows": 0.6 * (is_batched and body is not batch_that_mixes_its_rows),
        }
        flags = [flag for flag, chance in chances.items() if rng.random() < chance]
        return cls(
            function=body.__name__,
            values=values,
            first=rng.choice([*columns, *varied * 4, "extra"]),
            second=rng.choice([*columns, "extra"]),
            target=overwrites if overwrites and rng.random() < 0.7 else rng.choice(NEW_COLUMNS),
            constant=rng.randrange(3),
            flags=tuple(flag for flag in flags if flag != "async" or "seed" not in flags),
            format=format_,
            batch_size=rng.choice([1, 4, 7, 1000]) if is_batched else None,
        )

    @property
    def body(self):
        return FUNCTIONS[self.function]

    @property
    def reads_files(self):
        return self.body in READING_FILES

    @property
    def must_reuse_moved_rows(self):
        if "with_indices" in self.flags or "seed" in self.flags:
            return False
        # The rows that come of a resized or halved batch cannot be traced to those that went in.
        is_traceable = self.body not in RESIZING_BATCHES + FAILING
        # A table shows its dictionaries, which follow the order of the rows.
        return not self.batch_size or ("reuse_rows" in self.flags and is_traceable and self.format != "arrow")

    def options(self, columns):
        read_columns = [name for name in dict.fromkeys([self.first, self.second]) if name in columns]
        declared = VALUES[self.values].declared
        by_flag = {
            "with_indices": {"with_indices": True},
            "seed": {"seed": self.constant},
            "async": {},
            "remove_columns": {"remove_columns": read_columns[-1:] or None},
            "input_columns": {"input_columns": read_columns or None},
            "schema": {"schema": None if declared is None else {self.target: declared}},
            "skip": {"on_error": "skip"},
            "reuse_rows": {"reuse": "rows"},
        }
        options = {name: value for flag in self.flags for name, value in by_flag[flag].items()}
        if self.batch_size:
            options |= {"batched": True, "batch_size": self.batch_size, "format": self.format}
        if self.body is batch_of_another_length:
            options["remove_columns"] = columns
        return options

    def run(self, pool, dataset, calls, lookup_stem, **overrides):
        options = self.options(dataset.column_names) | overrides
        # A captured path counts for every row; one that is computed, only where it is opened.
        lookups = {reads_a_named_file: f"{lookup_stem}0.txt", reads_a_file_for_some_rows: lookup_stem}
        captured = Captured(self, VALUES[self.values].make, lookups.get(self.body))
        input_columns = options.get("input_columns")
        fn = counted(self.body, captured, calls, bool(self.batch_size), input_columns, "async" in self.flags)
        method = (
            pool.filter if self.body in FILTERS else pool.flat_map if self.body in FLAT_MAPS else pool.map
        )
        return method(fn, dataset, **options)


def shuffled(dataset, rng):
    return dataset.shuffle(rng.randrange(100))


def sliced(dataset, rng):
    return dataset.select(range(len(dataset) // rng.randint(2, 5), len(dataset)))


def sampled_with_repeats(dataset, rng):
    return dataset.select([rng.randrange(len(dataset)) for _ in range(len(dataset) * 2 // 3)])


def cut_to_a_trial(dataset, rng):
    return dataset.select(range(min(len(dataset), rng.randint(0, 6))))


def joined_to_itself(dataset, rng):
    return mapper.concat([sliced(dataset, rng), dataset.select(range(len(dataset) // 2))])


def with_a_column_renamed(dataset, rng):
    names = dataset.column_names
    unused = [name for name in ["extra", *NEW_COLUMNS] if name not in names]
    return dataset.rename_columns({rng.choice(names): rng.choice(unused)}) if names and unused else dataset


def with_two_names_swapped(dataset, rng):
    names = rng.sample(dataset.column_names, min(2, len(dataset.column_names)))
    return dataset.rename_columns(dict(zip(names, reversed(names), strict=True)))


def with_other_columns(dataset, rng):
    names = dataset.column_names
    return dataset.select_columns(rng.sample(names, len(names) - 1)) if len(names) > 1 else dataset


def beside_a_shuffled_column(dataset, rng):
    if len(dataset.column_names) < 2:
        return dataset
    name = rng.choice(dataset.column_names)
    return mapper.concat([dataset.select_columns(name).shuffle(0), dataset.remove_columns(name)], axis=1)


VIEWS = {
    view.__name__: view
    for view in [
        shuffled,
        sliced,
        sampled_with_repeats,
        cut_to_a_trial,
        joined_to_itself,
        with_a_column_renamed,
        with_two_names_swapped,
        with_other_columns,
        beside_a_shuffled_column,
    ]
}


@dataclasses.dataclass(frozen=True)
class Step:
    """A job, the views before it as names and seeds, and the name of its `output=` if it has one."""

    job: Job
    views: tuple[tuple[str, int], ...] = ()
    output: str | None = None

    def viewed(self, dataset):
        for name, seed in self.views:
            dataset = VIEWS[name](dataset, random.Random(seed))
        return dataset
