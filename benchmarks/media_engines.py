"""Each engine's way through the media workloads: from files on disk to synced arrays on disk.

Each returns its output files, whose column `out` holds the arrays.
"""

import io
import multiprocessing
import tarfile

import numpy as np
import pyarrow as pa
import soundfile
import soxr
from PIL import Image

from .engines.common import WORKERS, sync

SIDE = 224
RATE = 16_000
FLOOR_BATCH_ROWS = 32


def resized(image):
    return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def from_jpeg(data):
    return resized(Image.open(io.BytesIO(data)))


def from_flac(data):
    return soxr.resample(*soundfile.read(io.BytesIO(data), dtype="float32"), RATE)


def contents_of(workload, paths):
    for path in paths:
        if workload != "tars":
            yield path.read_bytes()
            continue
        with tarfile.open(path) as tar:
            yield from (tar.extractfile(member).read() for member in tar if member.name.endswith(".jpg"))


def files_of(source):
    return sorted(path for path in source.rglob("*") if path.is_file())


def _floor_part(workload, paths, target):
    decode, type_ = (from_flac, pa.float32()) if workload == "flac" else (from_jpeg, pa.uint8())
    schema, held = pa.schema({"out": pa.large_list(type_)}), []

    def flush():
        ends, values = np.cumsum([0, *map(len, held)]), np.concatenate(held)
        items = pa.Array.from_buffers(type_, len(values), [None, pa.py_buffer(values)])
        lists = pa.Array.from_buffers(schema[0].type, len(held), [None, pa.py_buffer(ends)], children=[items])
        writer.write_batch(pa.RecordBatch.from_arrays([lists], schema=schema))
        held.clear()

    with pa.ipc.new_file(str(target), schema) as writer:
        for data in contents_of(workload, paths):
            held.append(decode(data).ravel())
            if len(held) == FLOOR_BATCH_ROWS:
                flush()
        if held:
            flush()
    sync([target])


def floor():
    def run(workload, source, output):
        paths = files_of(source)
        shares = [paths[len(paths) * n // WORKERS : len(paths) * (n + 1) // WORKERS] for n in range(WORKERS)]
        targets = [output / f"{number}.arrow" for number in range(WORKERS)]
        with multiprocessing.get_context("fork").Pool(WORKERS) as pool:
            pool.starmap(_floor_part, zip([workload] * WORKERS, shares, targets, strict=True))
        return targets

    return run


def ours():
    import mapper
    import mapper.api.pool

    def run(workload, source, output):
        name = {"jpegs": "image", "tars": "jpg", "flac": "audio"}[workload]
        data = mapper.load(
            source, columns=name, schema={name: mapper.Audio(RATE)} if workload == "flac" else None
        )
        fn = (
            (lambda row: {"out": row[name]["array"]})
            if workload == "flac"
            else lambda row: {"out": resized(row[name])}
        )
        with mapper.Pool(workers=WORKERS) as pool:
            return sorted(pool.map(fn, data, remove_columns=name, output=output / "out").path.glob("*.arrow"))

    return run


def hugging_face():
    import datasets

    datasets.disable_progress_bars()
    # Its own decoder of audio needs torch and FFmpeg's libraries, so it gets the floor's.
    datasets.Audio.encode_example = lambda _, path: {"bytes": None, "path": path}

    def from_path(row):
        return {"out": soxr.resample(*soundfile.read(row["audio"]["path"], dtype="float32"), RATE)}

    def run(workload, source, output):
        builder, name = {
            "jpegs": ("imagefolder", "image"),
            "tars": ("webdataset", "jpg"),
            "flac": ("audiofolder", "audio"),
        }[workload]
        data = datasets.load_dataset(
            builder, data_dir=str(source), split="train", cache_dir=str(output / "cache")
        )
        if workload == "flac":
            data, fn = data.cast_column(name, datasets.Audio(decode=False)), from_path
        else:
            # Flat, since it stores an array of higher rank as nested lists, several times as slowly.
            fn = lambda row: {"out": resized(row[name]).ravel()}  # noqa: E731
        target = str(output / "out.arrow")
        data.map(fn, remove_columns=data.column_names, num_proc=WORKERS, cache_file_name=target)
        sync(paths := sorted(output.glob("out*.arrow")))
        return paths

    return run


def _daft(decoded_by):
    import daft
    import daft.udf.execution

    pa.array([0])
    daft.set_runner_native(num_threads=WORKERS)

    def contents(workload, source):
        if workload != "tars":
            files = daft.from_glob_path(f"{source}/**").sort("path").into_batches(FLOOR_BATCH_ROWS)
            return files.select(daft.col("path").download().alias("data"))

        # Its own `read_webdataset` takes longer to index these tars than this takes for the whole job.
        @daft.func(return_dtype=daft.DataType.binary())
        def members(path):
            yield from contents_of(workload, [source / path])

        tars = daft.from_pydict({"path": [path.name for path in files_of(source)]}).into_batches(1)
        return tars.select(members(daft.col("path")).alias("data")).into_batches(FLOOR_BATCH_ROWS)

    def run(workload, source, output):
        out = decoded_by(daft, workload, daft.col("data"))
        contents(workload, source).select(out.alias("out")).write_parquet(output, compression="none")
        sync(paths := sorted(output.glob("*.parquet")))
        return paths

    return run


def _by_function(daft, workload, data):
    """As bytes, which Daft converts and writes faster than arrays."""
    decode = from_flac if workload == "flac" else from_jpeg

    def as_bytes(contents):
        return decode(contents).tobytes()

    return daft.func(return_dtype=daft.DataType.binary())(as_bytes)(data)


def daft_with_function():
    return _daft(_by_function)


def daft_with_expressions():
    def decoded_by(daft, workload, data):
        return data.decode_image(mode="RGB").resize(SIDE, SIDE)

    return _daft(decoded_by)
