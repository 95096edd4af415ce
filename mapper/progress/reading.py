"""One reading of a job's progress, and its words."""

from typing import NamedTuple

from ..messages import bytes_text, duration_text


class Traffic(NamedTuple):
    in_flight: int | None = None
    seconds_waited: float = 0.0
    """For a turn under `rate_limit`, or because a row has asked for that."""


class Reading(NamedTuple):
    label: str
    rows: int
    """Input rows whose output has been written."""
    total: int
    size: int
    rate: float
    seconds: float
    memory_bytes: int
    stage: str = ""
    is_whole: bool = False
    reused: int | None = None
    """Rows whose answers come from earlier jobs. None where no function is called."""
    traffic: Traffic = Traffic()

    @property
    def percent(self) -> int:
        """100 means that the result can be opened, so all rows written is still 99."""
        return 100 if self.is_whole else min(99, 100 * self.rows // max(self.total, 1))

    def figures(self) -> str:
        rate = f"{self.rate:,.0f}" if self.rate >= 10 else f"{self.rate:.2g}"
        parts = [f"{self.rows:,}/{self.total:,} rows", f"{rate} rows/s", bytes_text(self.size)]
        if self.is_whole and self.reused is not None:
            parts.append(f"{self.total - self.reused:,} run, {self.reused:,} reused")
        elif self.reused:
            parts.append(f"{self.total - self.reused:,} to run, {self.reused:,} reused")
        if self.is_whole:
            parts.append(f"done in {duration_text(self.seconds)}")
        elif self.stage:
            parts.append(self.stage)
        elif self.rate and self.rows < self.total:
            parts.append(f"{duration_text((self.total - self.rows) / self.rate)} left")
        if self.traffic.in_flight is not None:
            parts.append(f"{self.traffic.in_flight:,} in flight")
        if self.traffic.seconds_waited >= 0.05:
            parts.append(f"waited {duration_text(self.traffic.seconds_waited)}")
        if self.memory_bytes and not self.is_whole:
            parts.append(f"workers {bytes_text(self.memory_bytes)}")
        return ", ".join(parts)

    def line(self) -> str:
        return f"{self.label}: {self.percent}% {self.figures()}"
