"""Choose the calls of a trial, and project the full job from what they took."""

import math
import random
from collections.abc import Sequence
from statistics import fmean, median

from ..compute.in_order import SLOW_CALL_SECONDS
from ..compute.plan import Plan
from ..results.records import Interval
from ..results.segments import Cost
from .pacer import Pacer


def sample_of(total_rows: int, grid: int, rows: int) -> list[Interval]:
    """Whole calls, one from each of equal stretches: at chance places, since data is often periodic.

    They are the same each time, so that two versions of a function are tried on the same rows.
    """
    calls, chance = math.ceil(total_rows / grid), random.Random(0)
    count = min(math.ceil(rows / grid), calls)
    chosen = (chance.randrange(one * calls // count, (one + 1) * calls // count) for one in range(count))
    return [(call * grid, min((call + 1) * grid, total_rows)) for call in chosen]


def are_too_cheap_to_time(costs: Sequence[Cost | None]) -> bool:
    """Each row of a sample is read and decoded alone, which then takes most of the time."""
    seconds = [one.seconds for one in costs if one]
    return bool(seconds) and median(seconds) < SLOW_CALL_SECONDS / 2


def projected_seconds(costs: Sequence[Cost | None], calls_left: int, plan: Plan, workers: int) -> float:
    """A cost of None is that of a call which a full job has answered. As many of the rest are taken to be so."""
    paid = list(filter(None, costs))
    if not paid:
        return 0.0
    warm = [one.seconds for one in paid if one.setup_seconds is None] or [one.seconds for one in paid]
    each, calls = fmean(warm), calls_left * len(paid) / len(costs)
    cold = [one.setup_seconds + max(one.seconds - each, 0) for one in paid if one.setup_seconds is not None]
    rounds = math.ceil(calls / (plan.lanes if plan.overlaps else workers))
    return max(cold, default=0.0) * bool(calls) + max(rounds * each, calls * Pacer(plan.rate_limit).interval)
