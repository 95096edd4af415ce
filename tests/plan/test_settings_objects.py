"""Of a settings object, what the function reads counts, and wherever that can be told, nothing else."""

import argparse
import copy
import dataclasses
import functools
import json

import pydantic
import pytest
from helpers import numbers


@dataclasses.dataclass
class Settings:
    max_len: int
    workers: int

    @property
    def limit(self):
        return self.max_len


@dataclasses.dataclass(slots=True)
class Nested:
    inner: Settings
    name: str = "run"


class Model(pydantic.BaseModel):
    max_len: int
    workers: int


def length_of(scale, settings):
    return scale * settings.max_len


def same(settings):
    return settings


def everything_in(settings):
    return json.dumps(vars(settings))


class Holder:
    def __init__(self, args):
        self.args = args

    def length(self):
        return length_of(1, self.args)

    def __call__(self, row):
        return {"y": self.length()}


class Leaker(Holder):
    def length(self):
        return everything_in(self.args)


class Reflector(Holder):
    def length(self):
        return str(vars(self))


def renaming(args):
    def fn(row):
        other = args
        return {"y": sum(other.max_len for _ in range(1))}

    return fn


def by_keyword(row, args):
    return {"y": args.max_len}


def of_dataclass(args):
    return Settings(**vars(args))


PARTIAL = {
    "attribute": lambda args: lambda row: {"y": args.max_len},
    "helper": lambda args: lambda row: {"y": length_of(1, args)},
    "keyword": lambda args: lambda row: {"y": length_of(settings=args, scale=row["x"] + 1)},
    "returned": lambda args: lambda row: {"y": same(args).max_len},
    "alias": renaming,
    "fn_kwargs": lambda args: (by_keyword, {"args": args}),
    "partial": lambda args: functools.partial(by_keyword, args=args),
    "class": lambda args: (Holder, {"args": args}),
    "instance": Holder,
    "property": lambda args: (lambda row, one: {"y": one.limit}, {"one": of_dataclass(args)}),
    "nested": lambda args: (lambda row, one: {"y": one.inner.max_len}, {"one": Nested(of_dataclass(args))}),
    "pydantic": lambda args: (by_keyword, {"args": Model(**vars(args))}),
}
WHOLE = {
    "vars": lambda args: lambda row: {"y": everything_in(args)},
    "text": lambda args: lambda row: {"y": f"{args}"},
    "getattr": lambda args: lambda row, name="workers": {"y": getattr(args, name) + args.max_len},
    "copy": lambda args: lambda row: {"y": copy.copy(args).workers + args.max_len},
    "list": lambda args: lambda row: {"y": [args, 0][0].workers + args.max_len},
    "either": lambda args: lambda row: {"y": (everything_in if row else same)(args)},
    "other": lambda args: lambda row: {"y": str((same if not row else everything_in)(args))},
    "chosen": lambda args: lambda row: {"y": (args if row else None).workers + args.max_len},
    "inner": lambda args: lambda row: {"y": (lambda: args)().workers + args.max_len},
    "locals": lambda args: (lambda row, args: {"y": str(locals()["args"])}, {"args": args}),
    "class": lambda args: (Leaker, {"args": args}),
    "reflector": lambda args: (Reflector, {"args": args}),
    "instance": Leaker,
    "asdict": lambda args: (lambda row, one: dataclasses.asdict(one), {"one": of_dataclass(args)}),
    "dump": lambda args: (lambda row, one: one.model_dump(), {"one": Model(**vars(args))}),
}


@pytest.fixture
def results(make_pool):
    def run(make):
        for max_len, workers in ((1, 1), (1, 2), (3, 2)):
            made = make(argparse.Namespace(max_len=max_len, workers=workers))
            fn, fn_kwargs = made if isinstance(made, tuple) else (made, None)
            yield pool.map(fn, numbers(1), fn_kwargs=fn_kwargs)

    pool = make_pool(workers=0, durable=False)
    return run


@pytest.mark.parametrize("way", PARTIAL)
def test_an_attribute_that_is_not_read_does_not_count(results, way):
    first, second, third = results(PARTIAL[way])
    assert (first.path == second.path, first["y"], third["y"]) == (True, [1], [3])


@pytest.mark.parametrize("way", WHOLE)
def test_an_object_that_is_used_whole_counts_whole(results, way):
    assert len({str(result[0]) for result in results(WHOLE[way])}) == 3


@pytest.mark.parametrize(
    "parse",
    [
        """
        parser = argparse.ArgumentParser()
        for name in ("--max_len", "--workers"):
            parser.add_argument(name, type=int)
        args = parser.parse_args()
        """,
        """
        from absl import flags
        for name in ("max_len", "workers"):
            flags.DEFINE_integer(name, 0, "")
        (args := flags.FLAGS)(sys.argv)
        """,
    ],
    ids=["argparse", "absl"],
)
def test_a_rerun_with_other_workers_goes_on(scripts, parse):
    source = f"""
        import argparse, os, sys, mapper
        {parse}
        def fn(row):
            assert row["x"] != 90 or os.path.exists("fixed")
            print("called")
            return {{"y": args.max_len}}
        print(set(mapper.Pool(workers=args.workers, progress=False).map(fn, {{"x": range(100)}})["y"]))
    """
    scripts.run(source, "--max_len=7", "--workers=1", code=1)
    scripts.write("fixed", "")
    assert scripts.run(source, "--max_len=7", "--workers=2").stdout == "called\n" * 10 + "{7}\n"


def test_a_pydantic_validator_counts_with_its_field(make_pool):
    def checking(field):
        class Record(pydantic.BaseModel):
            a: str = "a"
            b: str = "b"
            upper = pydantic.field_validator(field)(lambda text: text.upper())

        return lambda row: Record(a="a", b="b").model_dump()

    pool = make_pool(workers=0)
    found = [pool.map(checking(field), numbers(1), remove_columns="x") for field in "aba"]
    assert [one[0] for one in found[:2]] == [{"a": "A", "b": "b"}, {"a": "a", "b": "B"}]
    assert found[0].path == found[2].path
