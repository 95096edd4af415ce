"""Filter, tokenise and pack source files into blocks, then read them through a shuffled DataLoader.

Needs `transformers` and `torch`.
"""

import argparse
import sysconfig
from pathlib import Path

import numpy as np
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import mapper

BLOCK_TOKENS = 512


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, help="use only this many")
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[: parser.parse_args().files]
    files = mapper.load({"text": [path.read_text(encoding="utf-8") for path in paths]})
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")

    def pack(batch):
        tokens = np.concatenate(tokenizer(batch["text"], verbose=False)["input_ids"], dtype=np.int32)
        return {"input_ids": tokens[: len(tokens) // BLOCK_TOKENS * BLOCK_TOKENS].reshape(-1, BLOCK_TOKENS)}

    with mapper.Pool() as pool:
        long_files = pool.filter(lambda row: len(row["text"]) > 2000, files)
        blocks = pool.map(pack, long_files, batched=True, batch_size=8, remove_columns="text")

    loader = DataLoader(blocks.with_format("torch"), batch_size=8, shuffle=True, num_workers=2)
    tokens = sum(batch["input_ids"].numel() for batch in loader)
    print(f"{len(long_files)} of {len(files)} files, {len(blocks)} blocks, {tokens} tokens read")


if __name__ == "__main__":  # For the DataLoader, which may run this file again in its workers.
    main()
