"""A task as it passes through an agent. Every worker imports this module, so it must not import Ray."""

from __future__ import annotations

import pickle
from dataclasses import dataclass

from ..protocol import Context


@dataclass(frozen=True)
class SealedTask:
    data: bytes

    def run(self, context: Context) -> bytes:
        return pickle.dumps(pickle.loads(self.data).run(context), pickle.HIGHEST_PROTOCOL)
