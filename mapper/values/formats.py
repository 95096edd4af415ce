"""The formats in which rows are handed out."""

import importlib.util
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from ..errors import OptionError, suggest

Format = Literal["python", "numpy", "torch", "arrow", "pandas", "polars"]
TABLE_FORMATS = ("arrow", "pandas", "polars")
LIBRARY_FORMATS = ("torch", "pandas", "polars")
"""Each is named for the package that it needs."""


class FormatOptions(NamedTuple):
    """What `with_format` of a Hugging Face dataset says beside the format's name."""

    dtype: str | None = None
    hidden: tuple[str, ...] = ()
    plain: tuple[str, ...] = ()
    """Columns that are given as Python's values."""

    def format_of(self, column: str, format: str) -> str:
        return "python" if column in self.plain else format

    def typed(self, value: Any, format: str) -> Any:
        """A decoded value, with its numbers in the dtype."""
        if self.dtype is None or format == "python":
            return value
        # `datasets` leaves NumPy's single numbers as they are.
        if isinstance(value, np.ndarray) or (isinstance(value, np.generic) and format == "torch"):
            return value.astype(self.dtype) if value.dtype.kind in "biuf" else value
        if type(value) is dict:
            return {key: self.typed(item, format) for key, item in value.items()}
        return [self.typed(item, format) for item in value] if type(value) is list else value

    def renamed(self, names: Mapping[str, str]) -> "FormatOptions":
        hidden, plain = (tuple(names[one] for one in group if one in names) for group in self[1:])
        return FormatOptions(self.dtype, hidden, plain)


NO_OPTIONS = FormatOptions()


def checked_format(format: str | None) -> Format:
    if format is None:
        return "python"
    if format not in get_args(Format):
        raise OptionError(f"there is no format {format!r}. {suggest(format, get_args(Format))}")
    if format in LIBRARY_FORMATS and importlib.util.find_spec(format) is None:
        raise OptionError(
            f"the format {format!r} needs a package that is not installed: pip install {format}"
        )
    return format  # type: ignore[return-value]
