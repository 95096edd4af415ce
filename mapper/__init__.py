"""Parallel, resumable map over Arrow datasets, in flat memory.

    with mapper.Pool(workers=8) as pool:
        counted = pool.map(count_words, mapper.load("reviews.parquet"))

The names in `__all__` are the whole public interface.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .errors import (
    CorruptDataError,
    Failure,
    InputError,
    MapError,
    MapperError,
    OutputError,
    Retry,
    SchemaError,
)
from .stored import definition_of, stand_in_for_old_modules

if TYPE_CHECKING:
    from .api.dataset import Dataset
    from .api.loading import concat, load, load_splits
    from .api.mixing import mix
    from .api.pool import Pool
    from .config import Config
    from .dropin.patch import patch_datasets, unpatch_datasets
    from .values.features import Audio, ClassLabel, Image, Json

__all__ = [
    "Audio",
    "ClassLabel",
    "Config",
    "CorruptDataError",
    "Dataset",
    "Failure",
    "Image",
    "InputError",
    "Json",
    "MapError",
    "MapperError",
    "OutputError",
    "Pool",
    "Retry",
    "SchemaError",
    "concat",
    "load",
    "load_splits",
    "mix",
    "patch_datasets",
    "unpatch_datasets",
]

stand_in_for_old_modules()


def __getattr__(name: str) -> Any:
    """Imports on first use. Every worker imports this package, and needs little of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = definition_of(name)
    return value


def __dir__() -> list[str]:
    return __all__
