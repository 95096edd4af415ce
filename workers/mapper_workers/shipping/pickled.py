"""Read a pickle without running it. Its bytes follow the order of sets, which differs in every process."""

import io
import pickle
from typing import Any


class Recorded:
    """Stands for whatever a pickle would have built, and notes what it was given."""

    log: list[Any]
    parts: list[Any]

    def __new__(cls, *arguments: Any) -> "Recorded":
        made = super().__new__(cls)
        made.parts = [cls.__name__, arguments]
        cls.log.append(made)
        return made

    def __call__(self, *arguments: Any) -> "Recorded":
        return type(self)(self, *arguments)

    def _note(self, *values: Any) -> None:
        self.parts.append(values)

    __setstate__ = __setitem__ = extend = _note


def contents_of(value: Any) -> Any:
    """For a pickle, all that it would build. Anything else is returned as it is."""
    if type(value) is not bytes or value[:1] != pickle.PROTO or value[-1:] != pickle.STOP:
        return value
    log: list[Any] = []

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            return type(f"{module} {name}", (Recorded,), {"log": log})

    file = io.BytesIO(value)
    try:
        result = Unpickler(file).load()
    except Exception:
        return value
    return value if file.read(1) else [result, log]
