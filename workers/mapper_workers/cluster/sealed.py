"""A task as it passes through an agent. Every worker imports this module, so it must not import Ray."""

import pickle
from typing import NamedTuple

from ..protocol import Context


class SealedTask(NamedTuple):
    data: bytes

    def run(self, context: Context) -> bytes:
        say, hear = context.say, context.hear
        context.say = lambda note: say(seal(note))
        context.hear = lambda seconds: list(map(pickle.loads, hear(seconds)))
        return seal(pickle.loads(self.data).run(context))


def seal(value: object) -> bytes:
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
