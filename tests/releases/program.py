"""A user's program. A release runs it with `store`, and every later version with the other commands.

The archives hold what it stored, so never change a function that it maps. Each command prints JSON.
"""

import dataclasses
import enum
import functools
import json
import os
import pickle
import re
import sys
from pathlib import Path
from random import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

import mapper
from mapper import Dataset, concat, load

NUMBERS = {"x": list(range(6))}
WORDS = frozenset({"a", "b", "c"})
PATTERN = re.compile(r"\d")


def seen(x):
    with open("calls", "a") as log:
        print(x, file=log)
    if x == 4 and os.path.exists("broken"):
        raise ValueError("not yet")
    return x


def plain(row):
    return {"y": seen(row["x"]) + len(WORDS) + len(PATTERN.findall("1 2"))}


def scaled(row, factor=2):
    return {"y": seen(row["x"]) * factor}


def adding(amount):
    return lambda row: {"y": seen(row["x"]) + amount}


class Offset:
    def __init__(self, amount=100):
        self.amount = amount

    @functools.cached_property
    def twice(self):
        return 2 * self.amount

    def __call__(self, row):
        return {"y": seen(row["x"]) + self.twice}


class Mode(enum.Enum):
    DOUBLE = 2


@dataclasses.dataclass
class Settings:
    mode: Mode = Mode.DOUBLE


class Model(pydantic.BaseModel):
    bonus: int = 3


@functools.lru_cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def kind_of(value):
    return 0


kind_of.register(int, lambda value: 1)


async def waiting(row):
    return {"y": seen(row["x"])}


def importing(row):
    import helper

    return {"y": helper.triple(seen(row["x"]))}


def reading(value, read):
    return lambda row: {"y": read(value) + seen(row["x"])}


def half_done():
    return {"closure": (adding(10), {}), "class": (Offset, {"fn_kwargs": {"amount": 5}, "retries": 1})}


def datasets():
    """One for each class that a pickle may name."""
    result = load("finished")
    return {
        "result": result,
        "view": result.select(range(1, 4)).rename_columns({"y": "z"}),
        "parquet": load("rows.parquet"),
        "arrow file": load("rows.arrow", schema={"x": pa.int8()}),
        "csv": load("rows.csv"),
        "concat": concat([result, load(NUMBERS)]),
    }


def jobs(with_libraries):
    """By name: a method, a function, an input and options."""
    functions = {
        "function": plain,
        "lambda": lambda row: {"y": -seen(row["x"])},
        "closure": adding(7),
        "partial": functools.partial(scaled, factor=5),
        "class": Offset,
        "instance": Offset(1),
        "method": Offset(2).__call__,
        "cached helper": lambda row: {"y": fibonacci(seen(row["x"]))},
        "dispatcher": lambda row: {"y": kind_of(seen(row["x"]))},
        "global generator": lambda row: {"y": seen(row["x"]) + int(random())},
        "async": waiting,
        "lazy import": importing,
        "our names": lambda row: {"y": seen(row["x"]) + isinstance(load(NUMBERS), Dataset)},
        "our module": lambda row: {"y": seen(row["x"]) + len(mapper.load(NUMBERS))},
        "captured column": reading(load("finished")["y"], len),
        **{f"captured {name}": reading(data, len) for name, data in datasets().items()},
    }
    # These count by the versions of libraries, or of Python in full, which an archive cannot fix.
    if with_libraries:
        functions["array"] = reading(np.arange(3), lambda array: int(array.sum()))
    else:
        del functions["captured concat"]
    # On 3.14 the release hashed an annotated class with its line number, which was a fault.
    if with_libraries and sys.version_info < (3, 14):
        functions["dataclass"] = reading(Settings(), lambda settings: settings.mode.value)
        functions["pydantic"] = reading(Model(), lambda model: model.bonus)
    options = {
        "batched": True,
        "batch_size": 4,
        "format": "numpy",
        "input_columns": "x",
        "remove_columns": ["x", "x"],
        "with_indices": True,
        "with_rank": True,
        "fn_kwargs": {"factor": 3},
        "schema": {"y": pa.int16()},
        "seed": 0,
    }
    return {
        **{name: ("map", fn, NUMBERS, {}) for name, fn in functions.items()},
        **{f"over {name}": ("map", scaled, data, {}) for name, data in datasets().items()},
        "shuffled": ("map", scaled, load(NUMBERS).select([2, 0, 1]), {"batch_size": 9}),
        "options": ("map", lambda x, rows, rank, factor: {"y": x * factor + seen(0)}, NUMBERS, options),
        "filter": ("filter", lambda row: seen(row["x"]) % 2, NUMBERS, {}),
        "flat_map": ("flat_map", lambda row: [{"y": seen(row["x"])}] * 2, NUMBERS, {}),
    }


def observed(run):
    Path("calls").write_text("")
    rows = list(run())
    return {"rows": rows, "calls": sorted(map(int, Path("calls").read_text().split()))}


def call(pool, with_libraries):
    return {
        name: observed(functools.partial(getattr(pool, method), fn, data, **options))
        for name, (method, fn, data, options) in jobs(with_libraries).items()
    }


def store(pool, with_libraries):
    Path("helper.py").write_text("def triple(x):\n    return 3 * x\n")
    Path("rows.csv").write_text("x,zip\n1,00123\n2,10115\n")
    pq.write_table(table := pa.table(NUMBERS), "rows.parquet")
    with pa.ipc.new_file("rows.arrow", table.schema) as writer:
        writer.write_table(table)
    # Inputs and their conversions are known by their times, and an archive keeps whole seconds.
    for pattern in ("rows.*", "cache/converted/*/*"):
        for path in Path().glob(pattern):
            os.utime(path, (1_700_000_000, 1_700_000_000))
        load("rows.csv")
    pool.map(scaled, NUMBERS, output="finished")
    Path("datasets.pickle").write_bytes(pickle.dumps({**datasets(), "column": load("finished")["y"]}))
    Path("broken").touch()
    for name, (fn, options) in half_done().items():
        for purpose in ("resume", "repeat"):
            try:
                pool.map(fn, "rows.parquet", output=f"{purpose}-{name}", **options)
            except mapper.MapError:
                continue
            raise AssertionError("the job was to stop half way")
    Path("broken").unlink()
    Path("stored.json").write_text(json.dumps({"call": call(pool, with_libraries), "unpickle": unpickle()}))


def unpickle(*_):
    return {name: list(data) for name, data in pickle.loads(Path("datasets.pickle").read_bytes()).items()}


def resume(pool, _):
    return {name: observed(functools.partial(pool.resume, f"resume-{name}")) for name in half_done()}


def repeat(pool, _):
    return {
        name: observed(functools.partial(pool.map, fn, "rows.parquet", output=f"repeat-{name}", **options))
        for name, (fn, options) in half_done().items()
    }


if __name__ == "__main__":
    command, *flags = sys.argv[1:]
    os.environ["MAPPER_CACHE_DIR"] = "cache"
    with mapper.Pool(workers=0 if command == "store" else 2, progress=False) as the_pool:
        print(json.dumps(globals()[command](the_pool, "--with-libraries" in flags)))
