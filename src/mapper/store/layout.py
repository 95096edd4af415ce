"""The names in a result's folder. They are part of the format."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MANIFEST_NAME = "_manifest.json"
WORK_NAME = "_mapper"
RESULTS_NAME, CONVERTED_NAME = "results", "converted"
"""The two folders of the cache."""
UNCOMMITTED_SUFFIX = ".tmp"
SHARD_NAME = re.compile(r"\d{20}-[0-9a-f]+\.arrow")


def shard_names(start_row: int) -> Iterator[str]:
    """Unused names for the parts of one segment, in the order that they sort."""
    for number in itertools.count(secrets.randbits(47)):
        yield f"{start_row:020d}-{number:012x}.arrow"


@dataclass(frozen=True)
class Layout:
    root: Path

    @property
    def manifest(self) -> Path:
        return self.root / MANIFEST_NAME

    @property
    def work(self) -> Path:
        return self.root / WORK_NAME

    @property
    def lock(self) -> Path:
        return self.work / "lock"

    @property
    def job(self) -> Path:
        return self.work / "job.json"

    @property
    def journal(self) -> Path:
        return self.work / "journal"

    @property
    def function(self) -> Path:
        return self.work / "function.pickle"

    @property
    def publication(self) -> Path:
        return self.work / "publish.json"

    @property
    def damage_report(self) -> Path:
        return self.work / "damaged.json"

    @property
    def stop_report(self) -> Path:
        return self.work / "stopped.json"

    @property
    def staging(self) -> Path:
        return self.work / "shards"

    @property
    def inputs(self) -> Path:
        return self.work / "inputs"

    def locate(self, name: str) -> Path:
        """A job's shard is staged, unless the job took it over from the finished result."""
        staged = self.staging / name
        return staged if staged.exists() else self.root / name
