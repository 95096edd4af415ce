"""Resize a folder of photos, skip those that are corrupt, and look at the rows that failed. Needs `pillow`."""

import argparse

import mapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="a folder of images, or of WebDataset tars")
parser.add_argument("output", help="a folder for the result")
parser.add_argument("--column", default="image", help="for tars, the members' ending, such as jpg")
arguments = parser.parse_args()


def resize(row):
    return {arguments.column: row[arguments.column].resize((64, 64))}


resized = mapper.load(arguments.photos).map(resize, output=arguments.output, on_error="skip")
resized.show(3)
print(resized.failures)
