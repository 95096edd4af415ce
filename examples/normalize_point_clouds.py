"""Normalise point clouds held as torch tensors, from a read-only folder; then map the result again.

Needs `torch`. At the default size the input and each result take 1.4 GB.
"""

import argparse
import time
from pathlib import Path

import torch

import mapper

WIDTHS = {"points": 3, "normals": 3, "features": 6}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--rows", type=int, default=1000)
parser.add_argument("--points", type=int, default=30_000)
arguments = parser.parse_args()


def make_cloud(row, points):
    generator = torch.Generator().manual_seed(row["id"])
    return {name: 5 + 2 * torch.randn(points, width, generator=generator) for name, width in WIDTHS.items()}


def normalize(row, mean, deviation):
    return {name: (row[name] - mean) / deviation for name in WIDTHS}


with mapper.Pool() as pool:
    raw = arguments.folder / "raw"
    ids = {"id": range(arguments.rows)}
    pool.map(make_cloud, ids, fn_kwargs={"points": arguments.points}, output=raw)
    for path in (*raw.iterdir(), raw):
        path.chmod(path.stat().st_mode & ~0o222)

    clouds = mapper.load(raw).with_format("torch")
    for name, mean, deviation in (("normalized", 5.0, 2.0), ("halved", 0.0, 2.0)):
        started = time.perf_counter()
        settings = {"mean": mean, "deviation": deviation}
        clouds = pool.map(normalize, clouds, fn_kwargs=settings, output=arguments.folder / name, desc=name)
        points = clouds[0]["points"]
        print(
            f"{name} in {time.perf_counter() - started:.2f} s: mean {points.mean():.2f}, deviation {points.std():.2f}"
        )

print(clouds)
