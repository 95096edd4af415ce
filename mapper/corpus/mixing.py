"""The order in which `mix` draws rows."""

import math
from collections.abc import Sequence

import numpy as np

from ..sources.source import Indices


def mixed_rows(sizes: Sequence[int], weights: Sequence[float], seed: int, rows: int | None) -> Indices:
    """Numbers among the datasets' rows end to end.

    Each dataset has a turn at a random moment in every stretch of `1 / share`. So any run of rows has the right
    proportions, which independent draws would only approach, and more rows or more data leave the start as it was.
    """
    shares = np.array(weights) / max(weights)
    shares /= shares.sum()
    end = float((sizes / shares).min()) if rows is None else rows + len(sizes)
    moments, numbers = [], []
    for place, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        turns = np.arange(min(math.ceil(end * share), size if rows is None else math.inf))
        own = (turns + np.random.default_rng([seed, place]).random(len(turns))) / share
        moments.append(own[: own.searchsorted(end, side="right")])
        numbers.append(turns[: len(moments[-1])] % size + sum(sizes[:place]))
    order = np.argsort(np.concatenate(moments), kind="stable")[:rows]
    del moments, own, turns
    mixed: Indices = np.concatenate(numbers)[order]
    return mixed
