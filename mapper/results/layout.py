"""The names in a result's folder. They are part of the format."""

import contextlib
import itertools
import random
import re
from collections.abc import Callable, Iterator

from ..fs.interface import UNCOMMITTED_SUFFIX, AnyPath
from ..fs.paths import fs_of

MANIFEST_NAME = "_manifest.json"
WORK_NAME = "_mapper"
READS_NAME = "_reads"
LAYERS_NAME = "_layers"
DEFINITIONS_NAME = "_definitions.json"
RESULTS_NAME, CONVERTED_NAME, READERS_NAME = "results", "converted", "readers"
ANSWERS_NAME, COPIES_NAME = "answers", "copies"
"""The folders of the cache."""
SHARD_NAME = re.compile(r"\d{20}-[0-9a-f]+\.arrow")


def shard_names(start_row: int) -> Iterator[str]:
    """Unused names for the parts of one segment, in the order that they sort."""
    for number in itertools.count(random.SystemRandom().getrandbits(47)):
        yield f"{start_row:020d}-{number:012x}.arrow"


class InUse(Exception):
    pass


def _give_up() -> None:
    raise InUse


class Layout:
    def __init__(self, root: AnyPath) -> None:
        self.root, self.fs = root, fs_of(root)
        self.manifest = root / MANIFEST_NAME
        self.reads = root / READS_NAME
        self.layers = root / LAYERS_NAME
        self.definitions = root / DEFINITIONS_NAME
        self.work = work = root / WORK_NAME
        self.lock = work / "lock"
        self.job = work / "job.json"
        self.journal = work / "journal"
        self.function = work / "function.pickle"
        self.publication = work / "publish.json"
        self.damage_report = work / "damaged.json"
        self.stop_report = work / "stopped.json"
        self.former = work / "former.json"
        self.inputs = work / "inputs"
        self.staging = work / "shards" if self.fs.can_rename else root
        self.notes = self.function, self.job, self.former, self.damage_report, self.stop_report
        """The single files of a job in progress, in the order in which they go."""

    @contextlib.contextmanager
    def locked(self, while_waiting: Callable[[], None] = _give_up) -> Iterator[None]:
        """One writer a folder. Where the file system has no locks, that is the caller's duty."""
        try:
            with self.fs.lock(self.lock, while_waiting):
                yield
        finally:
            with contextlib.suppress(OSError):
                self.work.rmdir()

    def clear_stale_lock(self) -> None:
        """That of a writer that died just after finishing."""
        if self.fs.can_lock and self.work.exists() and not self.job.exists():
            with contextlib.suppress(InUse, OSError), self.locked():
                pass

    def is_locked(self) -> bool:
        return self.fs.is_locked(self.lock)

    def uncommitted(self, name: str) -> AnyPath:
        """Where a worker writes a shard."""
        return self.staging / (name + UNCOMMITTED_SUFFIX * self.fs.can_rename)

    def locate(self, name: str) -> AnyPath:
        """A job's shard is staged, unless the job took it over from the finished result."""
        elsewhere = (self.staging / name, self.layers / name) if self.fs.can_rename else ()
        return next((path for path in elsewhere if path.exists()), self.root / name)

    def locator(self) -> Callable[[str], AnyPath]:
        """`locate` for many shards: in a store, one listing saves a request for each."""
        if self.fs.can_rename:
            return self.locate
        listed = {path.name: path for path in self.root.iterdir()}
        return lambda name: listed.get(name) or self.root / name
