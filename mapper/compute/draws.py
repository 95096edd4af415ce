"""Notice a function that draws random numbers, whose answer to the same values would be another."""

import functools
import random
import sys
from collections import Counter
from typing import Any

from .stack import Party, party_of

_GENERATORS = {("random", "Random"), ("numpy", "Generator"), ("numpy", "RandomState"), ("torch", "Generator")}

_new_generators: Counter[Party] = Counter()
"""How often each has asked the system for a seed."""


def _count_new_generator() -> None:
    frame: Any = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") == "random":
        frame = frame.f_back
    _new_generators[party_of(frame.f_globals.get("__name__") or "") if frame else Party.PYTHON] += 1


@functools.cache
def _install() -> None:
    """NumPy seeds a new generator through `SystemRandom`, and so by way of this name."""
    module: Any = random
    urandom, seed = module._urandom, random.Random.seed

    def counted_urandom(size: int) -> Any:
        _count_new_generator()
        return urandom(size)

    @functools.wraps(seed)
    def counted_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None:
            _count_new_generator()
        seed(self, a, version)

    module._urandom, module.Random.seed = counted_urandom, counted_seed


def inherited_states() -> dict[str, list[object]]:
    """Of the global generators that a fork copies. Python's own seeds itself anew."""
    states: dict[str, list[object]] = {}
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        outer = get_state(legacy=False)
        inner = outer.pop("state").values()
        states["numpy"] = [outer, *(one.tobytes() if hasattr(one, "tobytes") else one for one in inner)]
    if get_state := getattr(torch := sys.modules.get("torch"), "get_rng_state", None):
        assert torch is not None
        states["torch"] = [get_state().numpy().tobytes()]
        if torch.cuda.is_initialized():
            states["cuda"] = [torch.cuda.get_rng_state().numpy().tobytes()]
    return states


class Draws:
    """Made before the function is, once a worker."""

    def __init__(self) -> None:
        _install()
        self._own_generators = _new_generators[Party.USER]
        self._holds_generator = False
        self._states: list[object] = []

    def look_at(self, fn: Any) -> None:
        kinds = {kind for value in getattr(fn, "__dict__", {}).values() for kind in type(value).__mro__}
        self._holds_generator = any(
            (str(kind.__module__).partition(".")[0], kind.__name__) in _GENERATORS for kind in kinds
        )

    def happened(self) -> bool:
        """Since this was last asked. A generator of the user's own may be drawn from at any time after."""
        before, self._states = (
            self._states,
            [random.getstate(), _new_generators[Party.LIBRARY], inherited_states()],
        )
        has_own = self._holds_generator or _new_generators[Party.USER] > self._own_generators
        return has_own or before != self._states
