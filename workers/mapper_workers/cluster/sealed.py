"""A task as it passes through an agent. Every worker imports this module, so it must not import Ray."""

import pickle
from typing import NamedTuple

from ..protocol import Context


class SealedTask(NamedTuple):
    data: bytes

    def run(self, context: Context) -> bytes:
        return pickle.dumps(pickle.loads(self.data).run(context), pickle.HIGHEST_PROTOCOL)
