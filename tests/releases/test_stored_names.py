"""What is stored today names nothing that a move of the source would change."""

import pickle
import pickletools

import pytest
from helpers import numbers

import mapper
from mapper import Dataset, Pool, concat, load, stored

LASTING = {"mapper", "mapper.errors", "mapper.stored", "mapper_workers.stored"}


def our_modules_in(data):
    names = set()
    while data:
        operations = list(pickletools.genops(data))
        names |= {
            value for _, value, _ in operations if isinstance(value, str) and value.startswith("mapper")
        }
        data = data[operations[-1][2] + 1 :]
    return names


@pytest.fixture
def everything(every_source):
    return every_source["x"]


def test_a_pickled_dataset(everything):
    assert our_modules_in(data := pickle.dumps(everything)) == {"mapper.stored"}
    assert pickle.loads(data) == everything


def test_a_stored_function(pool, everything):
    def fn(row):
        assert isinstance(concat([load(numbers(1))]), Dataset)
        raise mapper.InputError(f"{Pool.__name__} {len(everything)}")

    with pytest.raises(mapper.MapError, match="Pool 13") as caught:
        pool.map(fn, numbers(1))
    found = our_modules_in((caught.value.path / "_mapper/function.pickle").read_bytes())
    assert {"mapper.stored", "mapper_workers.stored"} <= found <= LASTING


@pytest.mark.parametrize("name", stored.HASHED_AS)
def test_every_name_of_the_first_release_leads_to_its_definition(name):
    module, first_name = stored.HASHED_AS[name]
    assert pickle.loads(f"c{module}\n{first_name}\n.".encode()) is getattr(stored, first_name)
