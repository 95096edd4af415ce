"""Embed sentences with all-MiniLM-L6-v2. The model is loaded once a worker, and never in the caller.

Needs `transformers` and `torch`.
"""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import mapper

SENTENCES = [
    "The cat sleeps on the sofa.",
    "Interest rates rose again in March.",
    "A kitten is napping on the couch.",
    "Preheat the oven before you knead the dough.",
]


class Embedder:
    def __init__(self, name):
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name).to(self.device).eval()

    @torch.no_grad()
    def __call__(self, batch):
        inputs = self.tokenizer(batch["text"], padding=True, truncation=True, return_tensors="pt").to(
            self.device
        )
        states = self.model(**inputs).last_hidden_state * inputs["attention_mask"].unsqueeze(-1)
        return {"embedding": torch.nn.functional.normalize(states.sum(dim=1))}


# With GPUs: mapper.Pool(gpus_per_worker=0.5)
with mapper.Pool() as pool:
    model = {"name": "sentence-transformers/all-MiniLM-L6-v2"}
    embedded = pool.map(Embedder, {"text": SENTENCES}, batched=True, batch_size=32, fn_kwargs=model)

vectors = np.asarray(embedded["embedding"])
print(vectors.dtype, vectors.shape)
print(f"Closest to {SENTENCES[0]!r}: {SENTENCES[1 + np.argmax(vectors[1:] @ vectors[0])]!r}")
