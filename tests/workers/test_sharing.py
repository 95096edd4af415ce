"""Large values that a function captures are held once, however many workers use them."""

import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from helpers import numbers, slow, wait_until

import mapper
from mapper.plan.function import FIRST_SCHEME, SCHEME, Function
from mapper.plan.signature import Payload
from mapper.results.layout import Layout
from mapper_workers.limits import process_bytes
from mapper_workers.shipping import bulk

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 10**6


class Tagged(np.ndarray):
    def __array_finalize__(self, origin):
        self.tag = getattr(origin, "tag", "none")


def arrays_of_every_layout(folder):
    raw = np.random.default_rng(0).integers(0, 100, 3 << 20, np.uint8)
    padded = np.dtype([("a", "u1"), ("b", ">i8")], align=True)
    for dtype in ("u1", "f4", ">i4", "c16", "M8[s]", ">m8[ms]", "S3", padded):
        cube = raw[: 6 * 70 * 400 * np.dtype(dtype).itemsize // 2].view(dtype).reshape(6, 70, 200)
        frozen = cube.view()
        frozen.flags.writeable = False
        yield from (cube, cube.T, cube.swapaxes(0, 1), cube[::-1], cube[:, :, 1:], frozen, frozen[:, 1:])
        yield from (np.broadcast_to(cube[0], cube.shape), cube.view(Tagged), cube.T.view(np.recarray))
    np.save(folder / "saved.npy", raw.reshape(-1, 1024))
    mapped = np.load(folder / "saved.npy", mmap_mode="r")
    yield from (mapped, mapped.T, mapped[::2], raw[1:-7].view("f8"), raw[:0], raw[:10:2])
    yield from (np.ma.masked_less(raw[:99_999], 5), raw[:9_999].astype(object)[::-1], raw.view("S1024")[::2])


def traits(array):
    flags, plain = array.flags, np.asarray(array)
    columns = [plain[name] for name in plain.dtype.names or ()] or [plain]
    values = [one.tolist() if one.dtype == object else one.tobytes() for one in columns]
    layout = array.shape, array.strides, flags.writeable, flags.aligned
    return type(array).__name__, str(array.dtype), *layout, getattr(array, "tag", None), values


def test_a_worker_gets_the_arrays_that_pickle_would_give(pool, tmp_path):
    arrays = list(arrays_of_every_layout(tmp_path))

    def fn(row):
        return {"traits": pickle.dumps(traits(arrays[row["x"]]))}

    found = pool.map(fn, numbers(len(arrays)), version="1")["traits"]
    for array, one in zip(arrays, found, strict=True):
        assert pickle.loads(one) == traits(pickle.loads(pickle.dumps(array, 5))), traits(array)[:5]


def test_an_array_has_the_fingerprint_of_its_plain_pickle(tmp_path, monkeypatch):
    def digests(array):
        payload = Payload(len, {"array": array}, None)
        function = Function(payload, [], has_version=False, needs_workers=True)
        return [function.digest_under(scheme) for scheme in (FIRST_SCHEME, SCHEME)]

    # NumPy may leave the padding of a struct out of its copy.
    arrays = [one for one in arrays_of_every_layout(tmp_path) if not one.dtype.names or one.flags.forc]
    in_place = list(map(digests, arrays))
    monkeypatch.setattr(bulk, "MIN_BULK_BYTES", sys.maxsize)
    assert in_place == list(map(digests, arrays))


def saved_and_mapped(folder, size):
    np.save(folder / "table.npy", np.ones(size, np.uint8))
    return np.load(folder / "table.npy", mmap_mode="r")


def frame_of(_, size):
    import pandas as pd

    ones = np.ones(size // 16, np.int64)
    return pd.DataFrame({"n": ones, "when": ones.view("M8[ns]")})


KINDS = {
    "array": (lambda _, size: np.ones(size, np.uint8), np.sum),
    "mapped": (saved_and_mapped, np.sum),
    "strided": (lambda _, size: {"in": [np.ones((size // 8, 2))[:, 0]]}, lambda held: held["in"][0].sum()),
    "arrow": (
        lambda _, size: pa.Table.from_batches(pa.table({"n": np.ones(size // 8)}).to_batches(size // 64)),
        lambda table: sum(np.frombuffer(one.buffers()[1]).sum() for one in table["n"].chunks),
    ),
    "frame": (frame_of, lambda frame: frame["n"].sum() + frame["when"].to_numpy().view("i8").sum()),
}


@on_linux
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("mapped", 100 * MB),
        slow("array", 300 * MB),
        *(slow(kind, 100 * MB) for kind in ("strided", "arrow", "frame")),
    ],
)
def test_no_process_has_a_copy_of_what_is_captured(make_pool, tmp_path, kind, size):
    make, total_of = KINDS[kind]
    pool = make_pool(shard_size=1, durable=False)

    def fn(row, held):
        total = int(total_of(held))
        read = int(Path("/proc/self/io").read_text().split()[1])
        return {"total": total, "own": process_bytes("self"), "read": read}

    least = pool.map(fn, numbers(1), fn_kwargs={"held": make(tmp_path, 640)})[0]
    held = make(tmp_path, size)
    tracemalloc.start()
    try:
        result = pool.map(fn, numbers(2), fn_kwargs={"held": held})
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
    assert result["total"] == [total_of(held)] * 2
    assert max(result["own"]) < least["own"] + size / 4
    assert max(result["read"]) < least["read"] + size / 4


@pytest.mark.any_backend(slow_on_ray=True)
def test_what_a_worker_writes_to_an_array_is_its_own(make_pool, calls):
    array = np.zeros(MB)
    view = array[:-1]

    def fn(row):
        array[row["x"]] = 1
        calls.meet(2)
        return {"seen": array[:2].tolist(), "in_view": view.sum(), "offset": array.ctypes.data % 64}

    result = make_pool(shard_size=1).map(fn, numbers(2))
    assert result[:] == {"x": [0, 1], "seen": [[1, 0], [0, 1]], "in_view": [0, 0], "offset": [0, 0]}
    assert not array.any()


def test_a_job_has_the_array_as_it_was_at_the_call_and_resumes_from_its_own_copy(pool, tmp_path):
    array, gate = np.ones(MB), tmp_path / "gate"

    def fn(row):
        array[0] += 1
        return {"v": array[1:].sum() + gate.stat().st_size}

    job = pool.submit(fn, numbers(1), output=tmp_path / "out")
    array[:] = 2
    with pytest.raises(mapper.MapError, match="gate"):
        job.result()
    gate.touch()
    whole = (stored := tmp_path / "out/_mapper/function.pickle").read_bytes()
    stored.write_bytes(whole[:-1])
    with pytest.raises(mapper.MapError, match="cut short"):
        pool.resume(tmp_path / "out")
    stored.write_bytes(whole)
    assert pool.resume(tmp_path / "out")["v"] == [MB - 1]


def test_a_change_while_a_job_waits_for_its_folder_does_not_reach_it(make_pool, tmp_path, capfd):
    pool, array, output = make_pool(progress=True), np.ones(MB), tmp_path / "out"
    with ThreadPoolExecutor(1) as thread, Layout(output).locked(lambda: None):
        job = thread.submit(pool.map, lambda row: {"v": array.sum()}, numbers(1), output=output)
        wait_until(lambda: "waiting for another job" in capfd.readouterr().err)
        array[:] = 2
    assert job.result()["v"] == [MB]


@pytest.mark.cluster
def test_a_job_in_a_bucket_has_its_arrays(pool, bucket):
    array = np.arange(MB)[::2]
    result = pool.map(lambda row: {"v": array[-1 - row["x"]]}, numbers(2), output=f"s3://{bucket}/out")
    assert result["v"] == [MB - 2, MB - 4]


@on_linux
@pytest.mark.torch
@pytest.mark.slow
def test_a_model_is_shared_and_its_views_stay_views(scripts):
    script = """
        import torch, mapper
        from mapper_workers.limits import process_bytes

        def make(rows):
            model = torch.nn.Sequential(torch.nn.Embedding(rows, 1000), torch.nn.Linear(1000, rows))
            model[1].weight = model[0].weight
            return model.requires_grad_(False)

        large, small, growing = torch.zeros(10**5), torch.zeros(4), torch.zeros(1)
        views = large[1:], small[1:]
        values = torch.arange(10.0**5)
        others = [values.to(kind) for kind in (torch.bfloat16, torch.bool, torch.uint16, torch.complex64)]
        others += [values.view(100, -1).T, values[:0], values[7], values.to_sparse()]
        others += [torch.nn.Parameter(values.clone()), torch.quantize_per_tensor(values, 1000, 0, torch.quint8)]

        def describe(tensor):
            dense = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
            return repr([type(tensor), tensor.dtype, tensor.layout, dense.stride(), dense.tolist()])

        def fn(row, model):
            top = model(torch.tensor([3])).argmax().item()
            own = process_bytes("self")
            assert model[1].weight is model[0].weight and model[0].weight.data_ptr() % 64 == 0
            large[1] = small[1] = 5
            assert [view[0] for view in views] == [5, 5]
            growing.resize_(100)
            return {"top": top, "own": own, "others": list(map(describe, others))}

        with mapper.Pool(workers=1, progress=False, durable=False) as pool:
            least, most = (pool.map(fn, {"x": [0]}, fn_kwargs={"model": make(n)})[0] for n in (10, 25_000))
        assert most["top"] == 3 and most["own"] < least["own"] + 25e6
        assert most["others"] == list(map(describe, others))
        assert large[1] == small[1] == 0
        growing.resize_(100)
    """
    scripts.run(script)
