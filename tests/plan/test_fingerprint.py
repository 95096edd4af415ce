"""A stored result is found again whenever it is the same job, and never otherwise."""

import functools
import logging
import pickle
import random
import re
import threading
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, slow

import mapper

HELPERS = """
    import dataclasses, enum, functools, threading, time, typing
    import pydantic

    STARTED = time.time()
    UNRELATED_LOCK = threading.Lock()
    STEP = 1

    class Mode(enum.Enum):
        PLAIN = 0

    class Pair(typing.NamedTuple):
        left: int = 0

    class Settings(pydantic.BaseModel):
        bonus: int = 0

    @dataclasses.dataclass
    class Base:
        words: frozenset = frozenset({"a", "b", "c"})

        @functools.cached_property
        def zero(self):
            return 0

    class Adder(Base):
        def add(self, x, more=0):
            return x + STEP + more + self.zero + Mode.PLAIN.value + Pair().left + Settings().bonus

    @functools.lru_cache
    def shift(x):
        return Adder().add(x) if x < 100 else shift(x - 1)
"""
SCRIPT = """
    import sys, mapper
    from package import helpers
    STOP = frozenset({"the", "a", "of", "and"})
    def fn(row, scale):
        print("called")
        import late
        return {"y": helpers.shift(row["x"]) * scale + len(STOP) + late.extra() + (row["x"] in {"p", "q", "r"})}
    with mapper.Pool(workers=int(sys.argv[1]), progress=False) as pool:
        print(pool.map(fn, {"x": [0]}, fn_kwargs={"scale": 1})[0]["y"])
"""
FILES = {
    "package/__init__.py": "",
    "package/helpers.py": HELPERS,
    "late.py": "from later import extra",
    "later.py": "def extra(): return 0",
    "script.py": SCRIPT,
}
EDITS = [
    ("package/helpers.py", "STEP = 1", "STEP = 10", 14),
    ("later.py", "return 0", "return 7", 12),
    ("script.py", '"of", ', "", 4),
    ("package/helpers.py", "x + STEP", "x - STEP", 3),
    ("package/helpers.py", "more=0", "more=2", 7),
    ("package/helpers.py", "return 0", "return 3", 8),
    ("package/helpers.py", "PLAIN = 0", "PLAIN = 4", 9),
    ("package/helpers.py", "left: int = 0", "left: int = 5", 10),
    ("package/helpers.py", "bonus: int = 0", "bonus: int = 6", 11),
    ("script.py", '"scale": 1', '"scale": 2', 6),
    ("script.py", '"x": [0]', '"x": [8]', 13),
]


@pytest.mark.parametrize("edits", [EDITS[:3], slow(EDITS[3:])], ids=["each file", "the rest"])
def test_the_cache_hits_across_processes_and_misses_after_every_real_change(scripts, edits):
    def run(workers=1, seed=0, name="script.py"):
        return scripts.python(name, workers, env={"PYTHONHASHSEED": str(seed)}).stdout.split()

    for name, code in FILES.items():
        scripts.write(name, code)
    assert run() == ["called", "5"]
    for name, code in FILES.items():
        path = scripts.write(name, code)
        path.write_text("# A comment.\n\n" + path.read_text().replace(":\n", ":  # More.\n\n"))
    (scripts.folder / "renamed.py").write_text((scripts.folder / "script.py").read_text())
    assert run(workers=3, seed=1) == run(workers=0, seed=2, name="renamed.py") == ["5"]

    for name, old, new, expected in edits:
        scripts.write(name, FILES[name].replace(old, new))
        assert run() == ["called", str(expected)], new
        scripts.write(name, FILES[name])


@pytest.mark.torch
@pytest.mark.slow
def test_real_captured_objects_hit_and_miss(scripts):
    source = """
        import logging, re, sys, torch, mapper
        from transformers import AutoTokenizer
        tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(len(tokenizer), 4), torch.nn.LayerNorm(4)).eval()
        pattern, logger = re.compile(r"\\W+"), logging.getLogger("app")
        @torch.no_grad()
        def embed(row):
            print("called")
            logger.debug("row")
            return {"v": model(torch.tensor(tokenizer(pattern.sub(" ", row["text"]))["input_ids"])).mean(0)}
        with mapper.Pool(workers=1, progress=False) as pool:
            for change in sys.argv[1:]:
                exec(change)
                print(pool.map(embed, {"text": ["Hello, world"]})[0]["v"].shape)
    """
    assert scripts.run(source, "pass", env={"PYTHONHASHSEED": "1"}).stdout == "called\n(4,)\n"
    changes = [
        "pass",
        "model[0].weight.data[5, 0] += 1",
        "tokenizer.padding_side = 'left'",
        "pattern = re.compile('x')",
    ]
    assert (
        scripts.run(source, *changes, env={"PYTHONHASHSEED": "2"}).stdout == "(4,)\n" + "called\n(4,)\n" * 3
    )


class Holder:
    def __init__(self, value):
        self.value = value

    def __call__(self, row):
        return {"y": 1}


def cycle(value):
    items = [value]
    items.append({"back": items})
    return items


DIFFERENT_VALUES = [
    *(lambda v=v: v for v in (1, 1.0, True, "1", b"1", None, 0.0, -0.0, (1,), 2**70)),
    lambda: [1],
    lambda: [[1], 2],
    lambda: [[1, 2]],
    lambda: {1},
    lambda: {"a": 1, "b": 2},
    lambda: {"b": 2, "a": 1},
    lambda: np.zeros(4, np.int32),
    lambda: np.zeros(4, np.float32),
    lambda: np.zeros((2, 2), np.float32),
    lambda: np.arange(6).reshape(2, 3).T,
    lambda: np.arange(6).reshape(3, 2),
    lambda: np.arange(10**5)[::2],
    lambda: pa.table({"a": [1]}),
    lambda: mapper.load({"a": [1]}),
    lambda: mapper.load({"a": [2]}),
    lambda: re.compile("a"),
    lambda: re.compile("a", re.IGNORECASE),
    lambda: logging.getLogger("a"),
    lambda: functools.partial(max, 1),
    lambda: functools.partial(min, 1),
    lambda: "abc".upper,
    lambda: Holder(1).__call__,
    lambda: Holder(2).__call__,
    lambda: np.sin,
    lambda: np.cos,
    lambda: cycle(1),
    lambda: cycle(2),
]


def test_equal_captured_values_hit_and_different_ones_never_do(make_pool):
    pool = make_pool(workers=0, durable=False)
    first, second = (
        [pool.map(Holder(make()), numbers(1)).path for make in DIFFERENT_VALUES] for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == len(DIFFERENT_VALUES)


def test_version_stands_in_for_the_function(pool, calls):
    def make():
        token = uuid.uuid4()
        return lambda row, extra: calls.add(str(token))

    for version, extra, total in (("1", 1, 1), ("1", 2, 1), ("2", 2, 2)):
        pool.map(make(), numbers(1), version=version, fn_kwargs={"extra": extra})
        assert len(calls.seen()) == total


class Restless:
    def __reduce__(self):
        return str, (uuid.uuid4().hex,)


@pytest.mark.parametrize(("make", "workers"), [(Restless, 1), (threading.Lock, 0)])
def test_what_cannot_be_hashed_never_hits_and_is_named(make_pool, make, workers):
    pool, client = make_pool(workers=workers), make()
    paths = set()
    for value in (1, 2, 2):
        random.seed(0)
        with pytest.warns(UserWarning, match="client.*version="):
            result = pool.map(lambda row: {"y": value if client else 0}, numbers(1))  # noqa: B023
        assert result["y"] == [value]
        paths.add(result.path)
    assert len(paths) == 3


def test_data_in_memory_is_known_by_its_contents(make_pool):
    pool, values = make_pool(workers=0), np.arange(3)
    data = mapper.load(pa.table({"x": values}))
    first = pool.map(Holder(0), data)
    assert pool.map(Holder(0), {"x": [0, 1, 2]}).path == first.path
    values[0] = 9
    assert pool.map(Holder(0), data)["x"] == [9, 1, 2]


def test_a_package_counts_by_its_version(scripts):
    scripts.write("site-packages/fancy/__init__.py", "def step(): return 1")
    metadata = scripts.write("site-packages/fancy_tools-1.0.dist-info/RECORD", "fancy/__init__.py,,").parent
    source = """
        import fancy, mapper
        print(mapper.Pool(workers=1).map(lambda row: {"y": fancy.step()}, {"x": [0]})[0]["y"])
    """
    assert scripts.run(source, env={"PYTHONPATH": "site-packages"}).stdout == "1\n"
    scripts.write("site-packages/fancy/__init__.py", "def step(): return 2")
    metadata.rename(metadata.with_name("fancy_tools-2.0.dist-info"))
    assert scripts.run(source, env={"PYTHONPATH": "site-packages"}).stdout == "2\n"


def test_command_line_arguments_that_the_function_reads_are_sent_and_count(scripts):
    source = """
        import sys, mapper
        print(mapper.Pool(workers=1).map(lambda row: {"y": sys.argv[1]}, {"x": [0]})[0]["y"])
    """
    assert [scripts.run(source, word).stdout for word in ("a", "b")] == ["a\n", "b\n"]


def test_a_captured_dataset_counts_by_its_files(make_pool, tmp_path):
    pool, paths = make_pool(workers=0), []
    for value in (1, None, 2):
        if value:
            pq.write_table(pa.table({"a": [value] * value}), tmp_path / "t.parquet")
        lookup = pickle.loads(pickle.dumps(mapper.load(tmp_path / "t.parquet")))
        assert lookup[0]["a"] == len(lookup)
        paths.append(pool.map(Holder(mapper.load(tmp_path / "t.parquet")), numbers(1)).path)
    assert paths[0] == paths[1] != paths[2]


def test_a_captured_path_counts_by_its_text_however_it_was_joined(make_pool):
    pool = make_pool(workers=0)
    ways = (Path("a/b"), Path("a") / "b", Path("a", ".", "b"), Path("a/c"))
    *same, other = (pool.map(Holder(path), numbers(1)).path for path in ways)
    assert len(set(same)) == 1
    assert other not in same
