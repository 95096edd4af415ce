"""Embed a folder of photos with a subfolder for each class, drop those unlike their class, and train on the rest.

Needs `timm`. No photo is copied: the cache holds the embeddings and the numbers of the kept rows.
"""

import argparse
import itertools

import numpy as np
import timm
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader

import mapper

MODEL = "hf_hub:timm/resnet18.a1_in1k"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="the folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch-size", type=int, default=16)
arguments = parser.parse_args()


def transform_for(model, is_training):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model), is_training=is_training)


class Embedder:
    def __init__(self):
        self.model = timm.create_model(MODEL, pretrained=True, num_classes=0).eval()
        self.transform = transform_for(self.model, is_training=False)

    @torch.no_grad()
    def __call__(self, batch):
        return {"embedding": normalize(self.model(torch.stack(list(map(self.transform, batch["image"])))))}


photos = mapper.load(arguments.photos).cast_column("image", mapper.Image("RGB"))
classes = photos.features["label"].names
embedded = photos.map(Embedder, batched=True, batch_size=arguments.batch_size, reuse="rows", on_error="skip")

centres = np.zeros((len(classes), len(embedded[0]["embedding"])), np.float32)
for batch in embedded.select_columns(["label", "embedding"]).with_format("numpy").iter(1000):
    np.add.at(centres, batch["label"], batch["embedding"])
centres /= np.linalg.norm(centres, axis=1, keepdims=True)
kept = embedded.filter(lambda row: (centres @ row["embedding"]).argmax() == row["label"])
print(f"Kept {kept.num_rows} of {photos.num_rows} photos of {', '.join(classes)}")

model = timm.create_model(MODEL, pretrained=True, num_classes=len(classes))
augment = transform_for(model, is_training=True)


def augmented(batch):
    return {"pixels": list(map(augment, batch["image"])), "label": batch["label"]}


loader = DataLoader(kept.with_transform(augmented), arguments.batch_size, shuffle=True, num_workers=1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
epochs = itertools.chain.from_iterable(itertools.repeat(loader))
for step, batch in enumerate(itertools.islice(epochs, arguments.steps)):
    loss = cross_entropy(model(batch["pixels"]), batch["label"])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"Step {step}: loss {loss.item():.3f}")
