"""`split="train[:10%]+test"`, with the rows that `datasets` gives for it."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ..errors import InputError, OptionError, suggest
from ..sources.names import usual_split_name

_BOUND = r"(-?\d[\d_]*)(%?)"
_PART = re.compile(rf"([^\[\]]+)\[(?:{_BOUND})?:(?:{_BOUND})?\](?:\((closest|pct1_dropremainder)\))?")


class SplitPart(NamedTuple):
    name: str
    start: int | None = None
    stop: int | None = None
    is_percent: bool = False
    drops_remainder: bool = False

    def rows_of(self, count: int) -> range:
        if self.drops_remainder and self.is_percent and count < 100:
            raise OptionError(f"pct1_dropremainder leaves nothing of {count} rows. Leave it out.")

        def row(bound: int | None) -> int | None:
            if bound is None or not self.is_percent:
                return bound
            return bound * (count // 100) if self.drops_remainder else round(bound * count / 100)

        return range(count)[row(self.start) : row(self.stop)]


def parts_of(split: object, known: Collection[str]) -> list[SplitPart]:
    """A split's own name comes first, whatever it holds."""
    if not isinstance(split, str):
        raise OptionError(f"split={split!r} is not valid: it should be a string, such as 'train[:10%]'.")
    if split in known:
        return [SplitPart(split)]
    if split == "all":
        return list(map(SplitPart, known))
    return [_part(text.strip(), known) for text in split.split("+")]


def _part(text: str, known: Collection[str]) -> SplitPart:
    if not (found := _PART.fullmatch(text)):
        if "[" in text and text not in known:
            raise OptionError(
                f"the split {text!r} is not valid: write it as 'train[:100]' or 'train[10%:20%]'."
            )
        return SplitPart(_named(text, known))
    name, start, start_unit, stop, stop_unit, rounding = found.groups()
    bounds = [None if one is None else int(one.replace("_", "")) for one in (start, stop)]
    is_percent = "%" in (start_unit, stop_unit)
    if is_percent and any(abs(bound or 0) > 100 for bound in bounds):
        raise OptionError(f"the split {text!r} is not valid: with a '%', both bounds are from -100 to 100.")
    return SplitPart(_named(name, known), bounds[0], bounds[1], is_percent, rounding == "pct1_dropremainder")


def _named(name: str, known: Collection[str]) -> str:
    alike = (one for one in known if usual_split_name(one) == usual_split_name(name))
    if (found := name if name in known else next(alike, None)) is None:
        raise InputError(f"there is no split {name!r}. {suggest(name, known)}")
    return found
