"""Data in memory is read once to be known, and once more to be written."""

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers

import mapper
from mapper.results.layout import Layout
from mapper.sources import memory


def double(row):
    return {"y": 2 * row["x"]}


@pytest.mark.parametrize(
    "data", [pa.table(numbers(3)), numbers(3), [{"x": 1}]], ids=["table", "dict", "list"]
)
def test_a_job_makes_two_passes_and_a_hit_one(make_pool, monkeypatch, data):
    pool, passes, write_stream = make_pool(workers=0), [], memory.write_stream
    monkeypatch.setattr(memory, "write_stream", lambda *arguments: passes.append(write_stream(*arguments)))
    pool.map(double, data)
    assert len(passes) == 2
    pool.map(double, data)
    assert len(passes) == 3


@pytest.mark.parametrize("is_described_again", [False, True])
def test_a_change_before_the_job_has_its_copy_is_refused(make_pool, tmp_path, is_described_again):
    pool, values = make_pool(workers=0), np.arange(3)
    data = mapper.load(pa.table({"x": values})).select([2, 0])
    with Layout(tmp_path / "out").locked(lambda: None):
        job = pool.submit(double, data, output=tmp_path / "out")
        values[0] = 9
        if is_described_again:
            assert pool.map(double, data)["y"] == [4, 18]
    with pytest.raises(mapper.InputError, match="changed after the call began"):
        job.result()
    values[0] = 0
    assert pool.map(double, data, output=tmp_path / "out")["y"] == [4, 0]
