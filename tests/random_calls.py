"""Seeded calls of `datasets`: a dataset, a format, a function and arguments."""

import asyncio
import copy
import datetime
import decimal
import functools
import random
from collections.abc import Mapping
from typing import NamedTuple

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import List, Value
from PIL import Image


def picture(i):
    return Image.new("RGB" if i % 2 else "L", (2, 2), i)


def tensor(values):
    import torch

    return torch.tensor(values)


COLUMNS = {
    "text": (Value("string"), lambda i: "word " * (i % 4)),
    "digits": (Value("large_string"), lambda i: f"{i:03}"),
    "small": (Value("int8"), lambda i: i - 5),
    "count": (Value("int64"), lambda i: i * 2**33),
    "score": (Value("float32"), lambda i: i / 7),
    "flag": (Value("bool"), lambda i: i % 3 == 0),
    "blob": (Value("binary"), lambda i: bytes([i, 0])),
    "time": (Value("timestamp[ms]"), lambda i: datetime.datetime(2020, 1, 1 + i % 28)),
    "label": (datasets.ClassLabel(names=["cat", "dog", "owl"]), lambda i: i % 3),
    "input_ids": (List(Value("int32")), lambda i: list(range(i % 4))),
    "pair": (List(Value("float64"), 2), lambda i: [i, 0.5]),
    "meta": (
        {"tags": List(Value("string")), "n": Value("int16")},
        lambda i: {"tags": ["a"] * (i % 3), "n": i},
    ),
    "grid": (datasets.Array2D((2, 2), "float32"), lambda i: [[i, 1], [2, 0.1]]),
    "photo": (datasets.Image(), picture),
}
if hasattr(datasets, "Json"):
    COLUMNS["any"] = datasets.Json(), lambda i: [{"a": i}, {"b": "x"}, [1, "y"]][i % 3]

VALUES = {
    "int": lambda i: i % 3,
    "large int": lambda i: i**9,
    "half": lambda i: i / 2,
    "int or float": lambda i: 0 if i % 4 else i + 0.25,
    "late float": lambda i: i if i < 9 else 0.5,
    "bool": lambda i: i % 2 == 0,
    "text": lambda i: "é" * i,
    "digits": lambda i: f"{i:03}",
    "some digits": lambda i: "x" if i == 5 else f"{i:03}",
    "name": lambda i: ["cat", "dog"][i % 2],
    "bytes": lambda i: b"\xff" * i,
    "none": lambda i: None,
    "some none": lambda i: None if i % 3 == 0 else i % 2,
    "late text": lambda i: None if i < 7 else "x",
    "text or int": lambda i: "x" if i % 5 == 4 else i,
    "ints": lambda i: list(range(i % 4)),
    "late items": lambda i: ["a"] * (i > 7),
    "two floats": lambda i: [i / 3, 1.0],
    "tuple": lambda i: (i, i),
    "lists": lambda i: [[i, 1], [2, 3]],
    "mixed list": lambda i: [i, "a"][: i % 3],
    "dict": lambda i: {"n": i, "tags": ["b"] * (i % 2)},
    "dict with none": lambda i: {"a": None if i % 2 else i, "b": "x" if i % 2 else None},
    "dict of other keys": lambda i: {"ab"[i % 4 == 3]: i},
    "dict in any order": lambda i: dict(sorted({"a": i, "b": "x"}.items(), reverse=i % 3 == 2)),
    "dicts": lambda i: [{"role": "user", "turn": n} for n in range(i % 3)],
    "empty dict": lambda i: {},
    "date": lambda i: datetime.date(2020, 1, 1 + i % 28),
    "datetime": lambda i: datetime.datetime(2020, 1, 1, microsecond=i * 500),
    "zoned": lambda i: datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc),
    "decimal": lambda i: decimal.Decimal(i) / 4,
    "float32": lambda i: np.float32(i / 3),
    "float64 or int": lambda i: np.float64(i / 2) if i % 2 else 0,
    "vector": lambda i: np.arange(i % 3, dtype=np.uint16),
    "matrix": lambda i: np.full((2, 2), i / 3, np.float32),
    "some matrix": lambda i: None if i % 3 == 0 else np.full((2, 2), i / 3),
    "clip": lambda i: {"rate": 8000, "array": np.linspace(0, 1, i % 3 + 1)},
    "image": picture,
    "images": lambda i: [picture(i), picture(i + 1)],
    "set": lambda i: {i} if i == 6 else None,
}
CONVERTIBLE = [
    "int",
    "int or float",
    "late float",
    "digits",
    "name",
    "some none",
    "late text",
    "two floats",
    "dict",
]
TENSORS = {
    "tensor": lambda i: tensor([[i / 3, 1], [2, 3]]),
    "tensor of one": tensor,
}
DECLARED = [
    ("int", Value("int8")),
    ("int", Value("string")),
    ("large int", Value("int32")),
    ("half", Value("float32")),
    ("int or float", Value("float64")),
    ("late text", Value("string")),
    ("name", datasets.ClassLabel(names=["cat", "dog"])),
    ("int", datasets.ClassLabel(names=["cat", "dog"])),
    ("late items", List(Value("string"))),
    ("two floats", List(Value("float16"), 2)),
    ("dict of other keys", {"a": Value("int64"), "b": Value("int32")}),
    ("matrix", datasets.Array2D((2, 2), "float64")),
    ("matrix", datasets.Array2D((None, 2), "float32")),
    ("image", datasets.Image()),
    *([("text or int", datasets.Json())] if hasattr(datasets, "Json") else []),
]


def described(value):
    """All that a function could tell of it."""
    if isinstance(value, Mapping):
        inner = {key: described(value[key]) for key in value}
        return f"{isinstance(value, dict)} {[one.__name__ for one in type(value).__mro__][-6:]} {inner}"
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return f"{type(value).__name__} {[described(one) for one in value]}"
    if isinstance(value, Image.Image):
        return f"{type(value).__name__} {value.mode} {value.tobytes()}"
    if isinstance(value, pd.DataFrame | pd.Series):
        return f"{value.dtypes} {described(value.to_numpy(object).tolist())}"
    if isinstance(value, pa.Table | pa.ChunkedArray):
        return f"{getattr(value, 'schema', None) or value.type} {value.to_pylist()}"
    return f"{type(value).__name__} {getattr(value, 'dtype', '')} {value!r}"


class Function(NamedTuple):
    """Takes its inputs and then their indices."""

    columns: tuple
    """Pairs of a name and a key of `VALUES`."""
    read: tuple
    style: str
    batched: bool
    copies: bool

    def __call__(self, *arguments):
        *inputs, indices = arguments
        row, numbers = inputs[0], indices if self.batched else [indices]
        numbers = [i for i in numbers for _ in range(i % 3 if self.copies else 1)]
        new = {name: [(VALUES | TENSORS)[kind](i) for i in numbers] for name, kind in self.columns}
        if self.style == "describe":
            new["seen"] = [described(inputs)] * len(numbers)
        if self.style == "table":
            return pa.table({"i": numbers, **new})
        if self.style == "frame":
            return pd.DataFrame({"i": numbers, **new})
        if self.style == "arrays" and self.batched:
            return {name: np.array(values) for name, values in new.items()}
        new = new if self.batched else {name: value for name, [value] in new.items()}
        for name in self.read:
            if isinstance(value := row[name], list) and self.style == "mutate" and not self.batched:
                value += value[:1]
        if self.style == "delete" and self.read:
            del row[self.read[0]]
        if self.style == "some rows":
            return new if numbers[:1] != [4] else {}
        if self.style in ("assign", "assign and copy"):
            row = copy.deepcopy(row) if self.style == "assign and copy" else row
            row.update(new)
            return row
        if self.style == "spread":
            return {**row, **new}
        return row | new if self.style == "or" else None if self.style == "none" else new


class Predicate(NamedTuple):
    batched: bool
    modulus: int

    def __call__(self, *arguments):
        *inputs, indices = arguments
        if not self.batched:
            return (indices + len(described(inputs))) % self.modulus
        return [(i + isinstance(inputs[0], dict)) % self.modulus > 0 for i in indices]


async def awaited(function, *arguments):
    await asyncio.sleep(0.001 * ("1" in str(arguments[-1])))
    return function(*arguments)


def _dataset(draw, folder):
    names, count = draw.sample(list(COLUMNS), draw.randint(1, 3)), draw.choice([1, 5, 13, 20])
    has_none = {name for name in names if draw.random() < 0.25 and name != "grid"}
    columns = {
        name: [None if name in has_none and i % 4 == 1 else COLUMNS[name][1](i) for i in range(count)]
        for name in names
    }
    data = datasets.Dataset.from_dict(columns, datasets.Features({name: COLUMNS[name][0] for name in names}))
    data.info.description, data._split = "described", datasets.Split.TEST
    if draw.random() < 0.6:
        data.save_to_disk(folder, num_shards=min(count, 2))
        data = datasets.load_from_disk(folder)
    views = [
        lambda: data.shuffle(0),
        lambda: data.select(range(count // 3, count)),
        lambda: datasets.concatenate_datasets([data, data.select([0])]),
        lambda: data.add_column("more", list(range(count))),
        lambda: data.select_columns(names[::-1]),
    ]
    return draw.choice(views)() if draw.random() < 0.5 else data


def _reversed(batch):
    return {name: values[::-1] for name, values in batch.items()}


def _formatted(draw, data, has_torch):
    format = draw.choice(
        [None] * 8 + ["numpy", "numpy", "arrow", "pandas", "polars", "custom"] + ["torch"] * has_torch
    )
    if format == "custom":
        return data.with_transform(_reversed)
    options = {"dtype": np.float16} if format == "numpy" and draw.random() < 0.2 else {}
    if draw.random() < 0.15:
        options |= {"columns": data.column_names[:1], "output_all_columns": draw.random() < 0.5}
    return data.with_format(format, **options)


def random_call(seed, folder, has_torch):
    """The dataset, the method's name, and its arguments without `num_proc`."""
    draw = random.Random(seed)
    data = _formatted(draw, _dataset(draw, str(folder)), has_torch)
    names, batched = data.column_names, draw.random() < 0.45
    options = {"with_indices": True, "batched": batched, "batch_size": draw.choice([1, 3, 4, 1000])}
    options |= {"writer_batch_size": draw.choice([2, 6, 1000]), "keep_in_memory": draw.random() < 0.1}
    if draw.random() < 0.15:
        options["input_columns"] = draw.sample(names, draw.randint(1, len(names)))
    if draw.random() < 0.15:
        return data, "filter", {"function": Predicate(batched, draw.choice([1, 2, 5])), **options}
    kinds = [*VALUES, *(TENSORS if has_torch else ())]
    targets = draw.sample([*names, "new", "attention_mask"], draw.randint(0, 2))
    columns = [(name, draw.choice(kinds)) for name in targets]
    styles = ["new"] * 4 + ["describe"] * 4 + ["table", "frame", "arrays", "none", "some rows"]
    is_mapping = "input_columns" not in options and data.format["type"] not in ("arrow", "pandas", "polars")
    style = draw.choice(
        styles + ["assign", "assign and copy", "spread", "or", "mutate", "delete"] * is_mapping
    )
    read = draw.sample(names, draw.randint(0, len(names))) if is_mapping else []
    removed = draw.sample(names, draw.randint(0, len(names))) if draw.random() < 0.4 else []
    copies = batched and draw.random() < 0.25
    options["remove_columns"] = names if copies and draw.random() < 0.8 else removed or None
    options |= {"drop_last_batch": draw.random() < 0.15, "try_original_type": draw.random() < 0.85}
    if hasattr(datasets, "Json") and draw.random() < 0.2:
        options["on_mixed_types"] = None
    if style != "describe" and draw.random() < 0.25:
        (kind, feature), name = draw.choice(DECLARED), draw.choice([*names, "new"])
        kept = {one: data.features[one] for one in names if one not in (options["remove_columns"] or ())}
        kept |= {"i": Value("int8")} if style in ("table", "frame") else {}
        columns, options["features"] = [(name, kind)], datasets.Features({**kept, name: feature})
    if style in ("table", "frame", "arrays"):  # Which of two faults comes first is chance.
        columns = [(name, kind if kind in CONVERTIBLE else "half") for name, kind in columns]
    function = Function(tuple(columns), tuple(read), style, batched, copies)
    function = functools.partial(awaited, function) if draw.random() < 0.1 else function
    return data, "map", {"function": function, **options}
