"""The values of a `Json` column, which are stored as text."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, slots=True)
class StoredJson:
    text: str

    @classmethod
    def of(cls, value: Any) -> "StoredJson":
        """Raises `ValueError` for a value that would not come back the same."""
        try:
            _check_keys(value)
            return cls(_ENCODER.encode(value))
        except RecursionError:
            raise ValueError("it contains itself, or is nested too deeply") from None

    def decoded(self) -> Any:
        return json.loads(self.text)

    def is_like(self, value: Any) -> bool:
        try:
            return (text := self.of(value).text) == self.text or text == _ENCODER.encode(self.decoded())
        except ValueError:
            return False


def _plain(value: Any) -> Any:
    if isinstance(value, StoredJson):
        return value.decoded()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise ValueError(f"JSON has no {type(value).__name__}; convert it to plain values")


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


def _check_keys(value: Any) -> None:
    """`json` would make strings of them."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            if not isinstance(key, str):
                raise ValueError(f"its key {key!r} is not a string, as JSON's are")
            _check_keys(item)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
