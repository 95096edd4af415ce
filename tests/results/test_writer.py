"""What writing shards leaves in memory."""

import gc
import weakref

import numpy as np
import pyarrow as pa
import pytest

from mapper.results.layout import Layout
from mapper.results.writer import ShardWriter


@pytest.mark.parametrize("end", [ShardWriter.close, ShardWriter.discard])
def test_no_batch_outlives_its_shard(tmp_path, end):
    layout = Layout(tmp_path)
    layout.uncommitted("any").parent.mkdir(parents=True)
    writer, values = ShardWriter(layout, 0, durable=False), np.arange(10)
    writer.add(pa.record_batch({"x": values}))
    writer.flush()
    end(writer)
    held = weakref.ref(values)
    del values
    gc.collect()
    assert held() is None
