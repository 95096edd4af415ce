"""What a job needs of every node of a cluster. It runs there, and imports little, since the job waits."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mapper_workers.shipping.origins import find_on_disk, own_roots, release_of

from ..errors import InputError, MapError, OutputError
from ..fs.paths import stamp_of


@functools.cache
def own_code_digest() -> str:
    """A version number would not tell two checkouts apart, and their tasks do not mix."""
    hasher = hashlib.blake2b(digest_size=16)
    for name, root in own_roots().items():
        for path in sorted(Path(root, name).rglob("*.py")):
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


def signature_of(path: str) -> object:
    """The same on two machines if they see the same file."""
    return dataclasses.replace(stamp_of(path), path="")


@dataclass(frozen=True)
class NodeCheck:
    job_path: Path | str
    own_digest: str
    releases: Mapping[str, str]
    """Of the packages that the function needs, by top-level name."""
    inputs: Mapping[str, object]
    """Signatures, by path: one file for each folder."""
    outputs: Mapping[str, object]
    environment: Mapping[str, str]

    def __call__(self, node: str) -> Sequence[Exception]:
        before = dict(os.environ)
        os.environ.update(self.environment)
        try:
            return [*self._code_problems(node), *self._path_problems(node)]
        finally:
            # Ray lends this process to others, who must not find the caller's credentials in it.
            for name in self.environment:
                del os.environ[name]
            os.environ.update({name: before[name] for name in self.environment.keys() & before.keys()})

    def _code_problems(self, node: str) -> Iterator[Exception]:
        if own_code_digest() != self.own_digest:
            yield self._unfit(
                f"{node} has another version of arrow-mapper. Install the caller's on every node"
            )
        if missing := sorted(name for name in self.releases if find_on_disk(name) is None):
            yield self._unfit(
                f"{node} lacks {', '.join(missing)}, which the function needs. Install it on every node, or "
                "name it in the runtime_env of ray.init"
            )
        for name, release in self.releases.items():
            if release and (found := release_of(name)) and found != release:
                yield UserWarning(
                    f"{node} has {found} where the caller has {release}. The result is filed under the caller's."
                )

    def _unfit(self, reason: str) -> MapError:
        return MapError(f"{reason}. The job is kept in {self.job_path}.", self.job_path)

    def _path_problems(self, node: str) -> Iterator[Exception]:
        for path, reason in _unseen(self.outputs):
            yield OutputError(
                f"{node} cannot use the output {self.job_path}: {path} {reason}. Give output= (or cache_dir) a "
                "folder that every node mounts at the same path, or an address such as s3:// that all can reach."
            )
        for path, reason in _unseen(self.inputs):
            yield InputError(
                f"{node} cannot use the input {path}: it {reason}. Every node must mount it at the same path, or "
                "reach it in a store. CSV and JSON are read from their copy in cache_dir, which must be shared too."
            )


def _unseen(signatures: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    for path, signature in signatures.items():
        try:
            if signature_of(path) != signature:
                yield path, "is another file there"
        except OSError as error:
            yield path, f"cannot be seen from there ({error.strerror})"
