"""Datasets by the names of their splits."""

from typing import Any

from ..stored import stored
from .methods import JobMethods


@stored
class Splits(JobMethods, dict[str, Any]):
    """A dict whose `map`, `filter` and `flat_map` run a job for each split."""
