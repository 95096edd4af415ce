"""Many shards, large files and small limits. These count files and rows; benchmarks/ has the timings."""

import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import manifest_of, numbers, shards_of, slow, write_arrow

import mapper
from mapper.api import exports
from mapper.sources import cursors


def mapped_shards(folder):
    return {
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    }


def with_shards(count, pool, folder):
    """A real result of one shard, listed many times under hard links. Each row is {"x": 0}."""
    pool.map(lambda row: None, numbers(1), output=folder)
    manifest, [shard] = manifest_of(folder), shards_of(folder)
    [segment] = manifest["segments"]
    for row in range(1, count):
        name = f"{row:020}-0.arrow"
        if row % 50_000:  # A file takes only so many links.
            os.link(shard, folder / name)
        else:
            (folder / name).write_bytes(shard.read_bytes())
            shard = folder / name
        manifest["segments"].append(
            {**segment, "start": row, "stop": row + 1, "parts": [{**segment["parts"][0], "path": name}]}
        )
    manifest["job"]["input"]["rows"] = count
    (folder / "_manifest.json").write_text(json.dumps(manifest))
    return folder


def test_opening_and_concatenating_touch_no_shard_and_a_row_touches_one(pool, tmp_path):
    folder = with_shards(100, pool, tmp_path / "out")
    data = mapper.concat([mapper.load(folder) for _ in range(3)]).shuffle(0)
    assert (len(data), data.column_names, mapped_shards(folder)) == (300, ["x"], set())
    assert (data[0], len(mapped_shards(folder))) == ({"x": 0}, 1)
    del data
    assert mapped_shards(folder) == set()


@pytest.mark.parametrize("count", [1000, slow(70_000)])
def test_every_row_of_many_shards_is_read_with_few_descriptors(pool, scripts, tmp_path, count):
    with_shards(count, pool, tmp_path / "out")
    done = scripts.run("""
        import resource, mapper
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        data = mapper.load("out")
        print(sum(1 for _ in data), len(data[:]["x"]), len(mapper.Pool(workers=2).map(lambda row: None, data)))
        print(sum("/out/" in line for line in open("/proc/self/maps")) <= 512)
    """)
    assert done.stdout == f"{count} {count} {count}\nTrue\n"


def test_to_arrow_beyond_the_mapping_limit_points_to_streaming(pool, tmp_path, monkeypatch):
    data = mapper.load(with_shards(200, pool, tmp_path / "out"))
    assert len(data.to_arrow()) == 200
    monkeypatch.setattr(exports, "RESERVED_MAPPINGS", exports.spare_mappings() - 100)
    with pytest.raises(mapper.MapperError, match=r"max_map_count.*iter\(batch_size\)"):
        data.to_arrow()


@pytest.fixture
def one_row_group(tmp_path):
    pq.write_table(pa.table({"x": range(200_000)}), tmp_path / "t.parquet", row_group_size=10**6)
    return tmp_path / "t.parquet"


@pytest.fixture
def decoded_rows(monkeypatch):
    counts, iter_batches = [], pq.ParquetFile.iter_batches

    def counting(*arguments, **options):
        for batch in iter_batches(*arguments, **options):
            counts.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", counting)
    return counts


def test_many_shards_in_one_row_group_decode_it_once_where_it_lies(
    make_pool, one_row_group, decoded_rows, tmp_path
):
    result = make_pool(workers=0, shard_size=5000, durable=False).map(
        lambda batch: None, one_row_group, batched=True, output=tmp_path / "out"
    )
    assert np.array_equal(result.to_arrow()["x"], np.arange(200_000))
    assert sum(decoded_rows) < 1.1 * 200_000
    assert not (tmp_path / "cache/converted").exists()


def test_a_worker_that_had_to_seek_far_stays_and_reads_on(make_pool, tmp_path):
    text = pa.array([f"{x:0200}" for x in range(100_000)])
    with pq.ParquetWriter(
        path := tmp_path / "t.parquet", pa.schema({"s": pa.string()}), compression="gzip", compression_level=1
    ) as writer:
        writer.write_table(pa.table({"s": pa.chunked_array([text] * 15)}), row_group_size=10**7)
    tail = mapper.load(path).select(range(1_490_000, 1_500_000))
    result = make_pool(workers=1, shard_size=1000).map(
        lambda batch: {"pid": [os.getpid()]}, tail, batched=True, remove_columns="s"
    )
    assert len(set(result["pid"])) == 1


def test_reading_parquet_out_of_order_unpacks_it_once(one_row_group, decoded_rows, monkeypatch):
    monkeypatch.setattr(cursors, "MIN_WASTED_BYTES", 0)
    data, order = mapper.load(one_row_group), np.random.default_rng(0).integers(0, 200_000, 2000).tolist()
    assert [data[index]["x"] for index in order] == order
    assert sum(decoded_rows) < 6 * 200_000


def text_of(lengths):
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    data = np.full(offsets[-1], ord("x"), np.uint8)
    return pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data))


def test_one_column_of_a_shuffled_view_gathers_only_that_column(scripts, tmp_path):
    table = pa.table({"x": range(100_000), "text": text_of([1000] * 100_000)})
    write_arrow(tmp_path / "a.arrow", table, rows_a_batch=1000)
    done = scripts.run("""
    import pyarrow as pa, mapper
    data = mapper.load("a.arrow")
    for view in (data, mapper.concat([data, data.rename_columns(dict(x="y", text="z"))], axis=1)):
        print(sum(view.shuffle(0)["x"]), pa.default_memory_pool().total_bytes_allocated() < 10e6)
    """)
    assert done.stdout == f"{sum(range(100_000))} True\n" * 2


@pytest.mark.parametrize("kind", ["spread", slow("together"), slow("view"), slow("repeated")])
def test_a_scan_sorted_by_length_gathers_few_long_rows_at_a_time(scripts, tmp_path, kind):
    lengths = np.full(40_200, 20)
    lengths[slice(200) if kind == "together" else slice(None, None, 201)] = 1_000_000
    order = np.argsort(lengths, kind="stable")
    order[-200:] = order[-1] if kind == "repeated" else order[-200:][::-1]
    np.save(tmp_path / "order.npy", order)
    table = pa.table({"text": text_of(lengths)})
    if kind == "view":  # A type that is read through the mapping.
        table = table.append_column("v", pa.array([None] * len(table), pa.list_view(pa.int8())))
    write_arrow(tmp_path / "a.arrow", table, rows_a_batch=1000)
    done = scripts.run("""
    import numpy as np, pyarrow.compute, mapper
    def megabytes(key):
        return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key)) / 1000
    data = mapper.load("a.arrow").select(np.load("order.npy"))
    open("/proc/self/clear_refs", "w").write("5")  # Resets the peak.
    before = megabytes("VmRSS")
    print(sum(len(row["text"]) for row in data), megabytes("VmHWM") - before)
    """)
    total, megabytes = map(float, done.stdout.split())
    assert (total, megabytes < 100) == (lengths.sum(), True), megabytes
