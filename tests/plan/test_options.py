"""One declaration gives an option its check, its signature, its identity and its way to the worker."""

import dataclasses
import inspect
import json

import pytest
from helpers import numbers

import mapper
from mapper.compute.plan import Options, Plan, Role
from mapper.plan.options import checked_plan, stored_plan
from mapper.results.documents import StoredJob, read_document

OTHER_VALUES = {
    "batched": True,
    "batch_size": 2,
    "format": "numpy",
    "input_columns": ("x",),
    "remove_columns": ("x",),
    "with_indices": True,
    "with_rank": True,
    "seed": 0,
    "version": "2",
    "depends_on": (__file__,),
    "on_error": "defer",
    "max_errors": None,
    "retries": 1,
    "timeout": 60.0,
    "concurrency": 3,
    "threads": 2,
    "rate_limit": "1000/s",
    "reuse": False,
    "desc": "label",
}


def declared(*roles):
    return [one.name for one in dataclasses.fields(Options) if one.metadata["role"] in roles]


def test_an_option_changes_the_job_exactly_if_it_is_declared_to(pool):
    assert set(OTHER_VALUES) == set(declared(Role.VALUES, Role.POSITION, Role.RUN))

    def folder(**options):
        return pool.map(lambda *_: None, numbers(2), **options).path

    folder(depends_on=__file__)  # Rows that were computed without it cannot vouch for that file.
    same = {name for name, value in OTHER_VALUES.items() if folder(**{name: value}) == folder()}
    assert same == {*declared(Role.RUN), "batch_size"}  # That one means nothing without batches.
    assert folder(batched=True, batch_size=1) != folder(batched=True)


def test_a_resume_gets_the_plan_of_the_call(pool):
    def fn(*_):
        raise ValueError

    options = {**OTHER_VALUES, "retries": 0, "threads": None}
    with pytest.raises(mapper.MapError) as caught:
        pool.map(fn, numbers(2), **options)
    path = caught.value.path / "_mapper/job.json"
    assert (
        stored_plan(read_document(StoredJob, path))
        == checked_plan("map", fn, options)
        == Plan(**options, is_layered=True)
    )
    assert "retries" not in json.loads(path.read_text())["settings"]


def test_help_lists_every_option():
    for option in dataclasses.fields(Options):
        assert f"\n    {option.name}: {option.metadata['meaning']}\n" in inspect.getdoc(mapper.Pool.map)


def test_a_wrong_call_is_refused_before_its_input_is_opened(pool):
    with pytest.raises(ValueError, match="retries"):
        pool.map(lambda row: None, "no such file.csv", retries=-1)


def test_a_worker_imports_nothing_that_only_the_caller_needs(pool, every_source):
    def fn(row):
        import sys

        return {
            "loaded": [
                name for name in ("pydantic", "rich", "filelock", "mapper.plan") if name in sys.modules
            ]
        }

    assert pool.map(fn, every_source, retries=1, seed=0)["loaded"] == [[]] * 13
