"""A source's views flattened, so that a batch of rows costs the same however many there are."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..fragment import Fragment

Indices = NDArray[np.int64]
Lookup = Callable[[Indices], Indices]


class Leg(NamedTuple):
    owner: str
    """Of the fragment's cursor."""
    fragment: Fragment
    columns: Sequence[str]
    """What the fragment calls the route's columns."""


class Route(NamedTuple):
    """Row `i` of these columns is row `first + lookup(i)` of the legs, end to end."""

    columns: Sequence[str]
    legs: Sequence[Leg]
    first: int = 0
    lookup: Lookup | None = None

    def follow(self, rows: Indices) -> Indices:
        rows = rows if self.lookup is None else self.lookup(rows)
        return rows + self.first if self.first else rows

    def after(self, lookup: Lookup) -> Route:
        own = self.lookup
        return self._replace(lookup=lookup if own is None else lambda rows: own(lookup(rows)))

    def of(self, columns: Sequence[str]) -> Route:
        """Some of its columns, in this order."""
        if list(columns) == list(self.columns):
            return self
        places = {name: place for place, name in enumerate(self.columns)}
        legs = [leg._replace(columns=[leg.columns[places[name]] for name in columns]) for leg in self.legs]
        return self._replace(columns=columns, legs=legs)


def renamed(routes: Sequence[Route], names: Mapping[str, str]) -> list[Route]:
    """Without the columns that get no name."""
    kept = ((route, [name for name in route.columns if name in names]) for route in routes)
    return [route.of(old)._replace(columns=[names[name] for name in old]) for route, old in kept if old]


def end_to_end(parts: Sequence[Sequence[Route]], lengths: Sequence[int]) -> list[Route]:
    """Columns share a route if they do in every part. One that a part lacks is left out."""
    starts = list(itertools.accumulate(lengths, initial=0))
    homes = [{name: number for number, one in enumerate(part) for name in one.columns} for part in parts]
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in homes[0] if homes else ():
        if all(name in home for home in homes):
            groups.setdefault(tuple(home[name] for home in homes), []).append(name)
    return [
        _joined([part[number].of(columns) for part, number in zip(parts, numbers, strict=True)], starts)
        for numbers, columns in groups.items()
    ]


def _joined(routes: Sequence[Route], starts: Sequence[int]) -> Route:
    stored = (sum(leg.fragment.rows for leg in route.legs) for route in routes)
    bases = list(itertools.accumulate(stored, initial=0))
    legs = [leg for route in routes for leg in route.legs]
    lookups = {number: route.lookup for number, route in enumerate(routes) if route.lookup}
    if not lookups and bases == list(starts) and not any(route.first for route in routes):
        return Route(routes[0].columns, legs)
    edges, firsts = np.array(starts), np.array([route.first for route in routes]) + bases[:-1]

    def lookup(rows: Indices) -> Indices:
        numbers = edges[1:].searchsorted(rows, "right")
        rows = rows - edges[numbers]
        for number in lookups.keys() & set(numbers.tolist()):
            is_own = numbers == number
            rows[is_own] = lookups[number](rows[is_own])
        found: Indices = rows + firsts[numbers]
        return found

    return Route(routes[0].columns, legs, lookup=lookup)
