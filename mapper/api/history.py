"""The steps that made a dataset."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..results.definitions import Definition
from ..sources.history import definitions_of, steps_of
from ..sources.source import Source


@dataclass(frozen=True)
class HistoryStep:
    """One job."""

    function: str
    started: datetime.datetime
    seconds: float | None
    """Over all its runs. None for a result of a release that kept no history."""
    rows_run: int
    rows_reused: int
    bytes_written: int
    source: str | None = field(default=None, repr=False)
    values: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The `repr` of small captured values, by name. Only the cache keeps these two."""


def history_of(source: Source) -> list[HistoryStep]:
    description = source.describe()
    definitions = definitions_of(description)
    return [
        HistoryStep(
            step.function,
            datetime.datetime.fromtimestamp(step.started_ns / 1e9, datetime.timezone.utc).astimezone(),
            step.seconds,
            step.rows_run,
            step.rows_reused,
            step.bytes_written,
            *definitions.get(step.id, Definition()),
        )
        for step in steps_of(description)
    ]
