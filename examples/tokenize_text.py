"""Tokenise the Python standard library's source with BERT's tokenizer, in batches.

Needs `transformers`, and downloads the tokenizer from huggingface.co on first use.
"""

import argparse
import sysconfig
import tokenize
from pathlib import Path

from transformers import AutoTokenizer

import mapper

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--files", type=int, help="use only this many")
arguments = parser.parse_args()


def read_source(path):
    with tokenize.open(path) as file:
        return file.read()


library = Path(sysconfig.get_path("stdlib"))
paths = sorted(
    path
    for path in library.rglob("*.py")
    if not {"site-packages", "test", "tests"} & set(path.parts[len(library.parts) :])
)
files = mapper.load(
    [{"path": str(path.relative_to(library)), "text": read_source(path)} for path in paths[: arguments.files]]
)

tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")


def encode(batch):
    # Whole files, far longer than the model's window: cutting them up is a later step's job.
    return {"input_ids": tokenizer(batch["text"], verbose=False)["input_ids"]}


with mapper.Pool() as pool:
    encoded = pool.map(
        encode, files, batched=True, batch_size=16, remove_columns="text", output=arguments.output
    )

print(encoded)
print(f"{sum(map(len, encoded['input_ids'])):,} tokens")
