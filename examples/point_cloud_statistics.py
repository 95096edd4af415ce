"""The mean and deviation of point clouds in one `reduce`, then the normalising map.

Each run adds one file to the folder. The `reduce` then reads only that file; the map runs over all of
them, because its arguments have changed.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import mapper

CLOUDS_A_FILE = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--points", type=int, default=30_000)
arguments = parser.parse_args()

arguments.folder.mkdir(parents=True, exist_ok=True)
number = len(list(arguments.folder.glob("*.parquet")))
clouds = np.random.default_rng(number).normal([1, 2, 3], 2, (CLOUDS_A_FILE, arguments.points, 3))
table = pa.table({"points": pa.FixedShapeTensorArray.from_numpy_ndarray(clouds.astype(np.float32))})
pq.write_table(table, arguments.folder / f"part-{number}.parquet")


def moments(batch):
    points = batch["points"].reshape(-1, 3).astype(np.float64)
    return np.stack([np.full(3, len(points)), points.sum(axis=0), (points**2).sum(axis=0)])


def normalize(row, mean, deviation):
    return {"points": ((row["points"] - mean) / deviation).astype(np.float32)}


with mapper.Pool() as pool:
    clouds = mapper.load(arguments.folder).with_format("numpy")
    count, total, squares = pool.reduce(moments, np.add, clouds, batch_size=4)
    mean = total / count
    deviation = np.sqrt(squares / count - mean**2)
    normalized = pool.map(normalize, clouds, fn_kwargs={"mean": mean, "deviation": deviation})

print(f"{len(normalized)} clouds, mean {mean.round(2)}, deviation {deviation.round(2)}")
print(normalized.path)
