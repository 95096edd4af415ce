"""Resize images, skip those that are corrupt, and then look at the rows that failed. Needs `pillow`."""

import argparse
import io

from PIL import Image

import mapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--images", type=int, default=200)


def make_photo(index):
    """Every seventh is cut short, as by a failed download."""
    file = io.BytesIO()
    Image.effect_mandelbrot((320 + index, 240), (-2, -1, 1, 1), 20).convert("RGB").save(file, "JPEG")
    return {"name": f"{index}.jpg", "file": file.getvalue()[: 700 if index % 7 == 3 else None]}


def resize(row):
    return {"image": Image.open(io.BytesIO(row["file"])).resize((64, 64))}


photos = mapper.load([make_photo(index) for index in range(parser.parse_args().images)])
with mapper.Pool() as pool:
    resized = pool.map(resize, photos, remove_columns="file", on_error="skip")

print(f"{len(resized)} images of size {resized[0]['image'].size}")
for failure in resized.failures:
    print(f"{photos[failure.row]['name']}: {failure.message}")
