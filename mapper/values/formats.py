"""The formats in which rows are handed out."""

import importlib.util
from typing import Literal, get_args

from ..errors import OptionError, suggest

Format = Literal["python", "numpy", "torch", "arrow", "pandas"]
TABLE_FORMATS = ("arrow", "pandas")
LIBRARY_FORMATS = ("torch", "pandas")
"""Each is named for the package that it needs."""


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
