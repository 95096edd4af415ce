"""`mix`."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ..corpus.mixing import mixed_rows
from ..errors import InputError, OptionError
from ..sources.views.rows import Selection
from ..validation import whole_number
from .dataset import Dataset
from .loading import concat, loaded_list


def mix(datasets: Iterable[Any], weights: Iterable[float], seed: int, rows: int | None = None) -> Dataset:
    """A view that draws from each dataset in proportion to its weight, and takes each one's rows in their order.

    It ends when one runs out. With `rows` it has that many, and those that run out start again. Columns match as
    in `concat`.
    """
    seed, rows = whole_number("seed", seed, 0), None if rows is None else whole_number("rows", rows, 0)
    is_list = isinstance(weights, Iterable) and not isinstance(weights, Mapping | str)
    shares = list(weights) if is_list else [None]
    if not all(
        isinstance(one, numbers.Real) and one is not True and 0 < float(one) < math.inf for one in shares
    ):
        raise OptionError(
            f"weights={weights!r} is not valid: it should be a list of numbers above 0. Leave out a dataset that "
            "is to give no rows."
        )
    parts = loaded_list(datasets, "mix")
    if len(parts) != len(shares):
        raise OptionError(f"mix needs a weight for each dataset, and has {len(shares)} for {len(parts)}.")
    sizes = list(map(len, parts))
    if 0 in sizes:
        raise InputError(
            f"dataset {sizes.index(0)} of the mix has no rows to draw. Leave it and its weight out."
        )
    whole = concat(parts)
    return whole._view(Selection(whole._source, mixed_rows(sizes, list(map(float, shares)), seed, rows)))  # type: ignore[arg-type]
