"""What a call of `datasets` says beyond our own options."""

from __future__ import annotations

import functools
import json
from typing import Any, NamedTuple


class Manner(NamedTuple):
    release: str
    features: dict[str, Any]
    """The input's. These two are as that library writes them in JSON."""
    declared: dict[str, Any] | None
    format: str | None
    first_batch_rows: int
    """The input rows whose results decide the types."""
    tries_old_types: bool
    writer_options: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps(self._asdict())


@functools.lru_cache(maxsize=8)
def manner_from(text: str) -> Manner:
    return Manner(**json.loads(text))


def features_from(described: dict[str, Any]) -> Any:
    import datasets

    return datasets.Features.from_dict(described)
