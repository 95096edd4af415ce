"""`with_transform` reads as it does in `datasets`."""

import pickle

import datasets
import numpy as np
import pytest
from helpers import numbers

import mapper


def with_size(batch):
    return {"double": [2 * x for x in batch["x"]], "size": np.full(len(batch["x"]), len(batch["x"]))}


@pytest.mark.parametrize(
    "read",
    [
        lambda data: data[3],
        lambda data: data[1:4],
        lambda data: data[[4, 0]],
        lambda data: data.__getitems__([4, 0, 1]),
        lambda data: list(data),
        lambda data: list(data.iter(2)),
        lambda data: data.shuffle(seed=0).select([1, 2])[:],
        lambda data: data.train_test_split(test_size=2, seed=0)["test"][0],
        lambda data: pickle.loads(pickle.dumps(data))[1],
        lambda data: data.with_format(None)[1],
        lambda data: data.with_transform(lambda batch: {"y": batch["x"]})[1],
        lambda data: data.num_rows,
    ],
)
def test_reading(read):
    theirs = datasets.Dataset.from_dict(numbers(5)).with_transform(with_size)
    assert repr(read(mapper.load(numbers(5)).with_format("numpy").with_transform(with_size))) == repr(
        read(theirs)
    )


def test_columns_are_the_transform_s_and_exports_the_stored_ones(tmp_path):
    data = mapper.load(numbers(3)).with_transform(with_size)
    assert list(data["double"]) == data["double"][:] == np.asarray(data["double"]).tolist() == [0, 2, 4]
    assert (data.column_names, data.to_arrow().to_pydict(), data.save(tmp_path).column_names) == (
        ["x"],
        numbers(3),
        ["x"],
    )
    assert data.to_hf()[1] == mapper.concat([data, data])[4] == {"double": 2, "size": 1}


def test_a_transform_is_never_dropped_or_misread_silently(make_pool):
    data = mapper.load(numbers(3)).with_transform(with_size)
    with pytest.raises(mapper.InputError, match="has a transform"):
        make_pool().map(lambda row: None, data)
    with pytest.raises(ValueError, match="after concat"):
        mapper.concat([data, numbers(1)])
    for wrong in (lambda batch: None, lambda batch: {"y": "a"}, lambda batch: {"y": np.zeros((3, 9))}):
        with pytest.raises(TypeError, match="the transform"):
            data.with_transform(wrong)[0]
