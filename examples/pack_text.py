"""Tokenise source files and pack them into blocks, with no token lost, then read them through a DataLoader.

Needs `transformers` and `torch`.
"""

import argparse
import sysconfig
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoTokenizer

import mapper

BLOCK_TOKENS = 512
IGNORED_LABEL = -100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, help="use only this many")
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[: parser.parse_args().files]
    files = mapper.load({"text": [path.read_text(encoding="utf-8") for path in paths]})
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    end = tokenizer.eos_token_id

    def encode(batch):
        encoded = tokenizer(batch["text"], verbose=False)
        return {**encoded, "labels": encoded["input_ids"]}

    with mapper.Pool() as pool:
        documents = pool.map(encode, files, batched=True, batch_size=8, remove_columns="text")
        blocks = pool.pack(
            documents,
            ["input_ids", "attention_mask", "labels"],
            BLOCK_TOKENS,
            separator={"input_ids": end, "attention_mask": 1, "labels": end},
            last={"input_ids": end, "attention_mask": 0, "labels": IGNORED_LABEL},
        )

    # `seq_lengths` differs in length from row to row, so it needs a collate function of the model's.
    tensors = blocks.remove_columns("seq_lengths").with_format("torch")
    loader = DataLoader(tensors, batch_size=8, shuffle=True, num_workers=2)
    tokens = sum(int(batch["attention_mask"].sum()) for batch in loader)
    print(f"{len(files)} files, {len(blocks)} blocks, {tokens} tokens read")


if __name__ == "__main__":  # For the DataLoader, which may run this file again in its workers.
    main()
