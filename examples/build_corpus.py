"""From folders of text files to Parquet and a loader that resumes; then add a file, and do it all again.

The texts are Python's own: its library's source, and the topics of its `help`. Needs `transformers` and `torch`.
"""

import argparse
import json
import os
import re
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import mapper

WEIGHTS = {"code": 0.7, "prose": 0.3}
BLOCK_TOKENS, BATCH_ROWS = 256, 4


def write_texts(folder, count):
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:count]
    code = {path.stem: path.read_text(encoding="utf-8") for path in sources}
    copies = {f"{name}_vendored": f"# Copied from {name}.\n{code[name]}" for name in list(code)[::5]}
    for kind, texts in (("code", code | copies), ("prose", topics)):
        (folder / kind).mkdir(parents=True)
        for name, text in texts.items():
            (folder / kind / f"{name}.txt").write_text(text, encoding="utf-8")


def clean(row):
    return {"text": re.sub(r"\n{3,}", "\n\n", row["bytes"].decode()).strip()}


def build(pool, tokenizer, work):
    def tokenise(batch):
        encoded = tokenizer(batch["text"], verbose=False)["input_ids"]
        return {"input_ids": [np.array(ids, np.uint16) for ids in encoded]}

    parts = []
    for kind in WEIGHTS:
        files = mapper.load(work / "texts" / kind, file_format="files")
        distinct = pool.dedup(pool.map(clean, files, remove_columns="bytes"), "text", near=0.8)
        documents = pool.map(tokenise, distinct, batched=True, batch_size=16, reuse="rows")
        parts.append(pool.pack(documents, "input_ids", BLOCK_TOKENS, tokenizer.eos_token_id, last="drop"))
        print(f"{kind}: {len(distinct)} of {len(files)} files, {len(parts[-1])} blocks")
    mixed = mapper.mix(parts, list(WEIGHTS.values()), seed=0)
    mixed.to_parquet(work / "corpus", max_file_size="200kB", compression="zstd")
    return mixed


def train(work, steps):
    """Under torchrun, each rank does this. The checkpoint counts the rows of all, so their number may change."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    checkpoint = work / "checkpoint.json"
    start = seen = json.loads(checkpoint.read_text()) if checkpoint.exists() else 0
    rows = mapper.load(work / "corpus", columns="input_ids").for_rank(rank, ranks, seed=0, start=start)
    for _, batch in zip(range(steps), DataLoader(rows.with_format("torch"), BATCH_ROWS), strict=False):
        seen += ranks * len(batch["input_ids"])  # The model's step goes here.
    if rank == 0:
        checkpoint.write_text(json.dumps(seen))
    print(f"Trained on rows {start} to {seen}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a new folder")
    parser.add_argument("--files", type=int, help="use only this many source files")
    arguments = parser.parse_args()
    work, tokenizer = arguments.work, AutoTokenizer.from_pretrained("openai-community/gpt2")
    write_texts(work / "texts", arguments.files)

    with mapper.Pool() as pool:
        first = build(pool, tokenizer, work)
        train(work, steps=3)
        train(work, steps=3)

        (work / "texts/prose/news.txt").write_text("A new text has come in. " * 100)
        second = build(pool, tokenizer, work)
        (work / "checkpoint.json").unlink()  # It counts places in the order of the old rows.
        train(work, steps=3)

    for step in (step for step in second.history if step not in first.history):
        print(f"{step.function}: {step.rows_run} rows run, {step.rows_reused} reused")


if __name__ == "__main__":
    main()
