"""The names in a result's folder. They are part of the format."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..storage.paths import AnyPath, is_remote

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
    root: AnyPath

    @property
    def is_remote(self) -> bool:
        return is_remote(self.root)

    @property
    def manifest(self) -> AnyPath:
        return self.root / MANIFEST_NAME

    @property
    def work(self) -> AnyPath:
        return self.root / WORK_NAME

    @property
    def lock(self) -> AnyPath:
        return self.work / "lock"

    @property
    def job(self) -> AnyPath:
        return self.work / "job.json"

    @property
    def journal(self) -> AnyPath:
        return self.work / "journal"

    @property
    def function(self) -> AnyPath:
        return self.work / "function.pickle"

    @property
    def publication(self) -> AnyPath:
        return self.work / "publish.json"

    @property
    def damage_report(self) -> AnyPath:
        return self.work / "damaged.json"

    @property
    def stop_report(self) -> AnyPath:
        return self.work / "stopped.json"

    @property
    def notes(self) -> tuple[AnyPath, ...]:
        """The single files of a job in progress, in the order in which they go."""
        return self.function, self.job, self.damage_report, self.stop_report

    @property
    def staging(self) -> AnyPath:
        return self.root if self.is_remote else self.work / "shards"

    def uncommitted(self, name: str) -> AnyPath:
        """Where a worker writes a shard."""
        return self.staging / (name if self.is_remote else name + UNCOMMITTED_SUFFIX)

    @property
    def inputs(self) -> AnyPath:
        return self.work / "inputs"

    def locate(self, name: str) -> AnyPath:
        """A job's shard is staged, unless the job took it over from the finished result."""
        staged = self.staging / name
        return staged if self.is_remote or staged.exists() else self.root / name

    def locator(self) -> Callable[[str], AnyPath]:
        """`locate` for many shards: in S3, one listing saves a request for each."""
        if not self.is_remote:
            return self.locate
        listed = {path.name: path for path in self.root.iterdir()}
        return lambda name: listed.get(name) or self.root / name
