"""The JSON documents of the format: the manifest of a result, and the description of a job in progress."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeVar

import pyarrow as pa
from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError, model_validator

from ..errors import CorruptDataError, Failure
from ..fs.errors import StorageError
from ..fs.interface import AnyPath
from ..values.kinds import schema_from_bytes
from .layout import SHARD_NAME, Layout
from .segments import Checksum, Part, Segment, digest_of

FORMAT_NAME = "arrow-mapper"
FORMAT_VERSION = 1
LAYERS = "layers"
KNOWN_FEATURES = frozenset({LAYERS})

_BLANK_CHECKSUM = "xxh3_64:" + "0" * 16
_CHECKSUM_ENTRY = re.compile(rb'\A\{"checksum": "(xxh3_64:[0-9a-f]{16})"')


def _decode_base64(value: Any) -> Any:
    return base64.b64decode(value, validate=True) if isinstance(value, str) else value


Base64 = Annotated[
    bytes, BeforeValidator(_decode_base64), PlainSerializer(lambda data: base64.b64encode(data).decode())
]


class Model(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class Fingerprint(Model):
    scheme: int
    function: str
    options: dict[str, Any]
    declared: Base64
    """The types given as `schema=`."""
    parts: dict[str, str]
    """Not part of the identity: names what changed when `function` differs."""


class Input(Model):
    rows: int
    digest: str
    schema_digest: str
    source: dict[str, Any]


class Basis(Model):
    """What all of a job's rows rest on, as it was when the job began. No part of its identity."""

    started_ns: int = 0
    is_afresh: bool = False
    """Whether it began with `cache=False`."""
    named: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    """These two are references, as a segment's `reads` are."""
    needs: tuple[str, ...] = ()
    """The folders of the results, and of the cache's other entries, that it reads."""
    kin: str = ""
    """Jobs of one kin give the same answers for the same values. Empty if it has none."""


class Job(Model):
    name: str
    fingerprint: Fingerprint
    input: Input
    grid: int
    """Batches, and so segments, start at multiples of this."""
    basis: Basis = Basis()

    @property
    def recipe(self) -> str:
        """Identifies the function and its options, apart from declared types."""
        return digest_of([self.fingerprint.scheme, self.fingerprint.function, self.fingerprint.options])

    @property
    def step_id(self) -> str:
        return digest_of([self.identity, self.basis.started_ns])

    @property
    def identity(self) -> str:
        return digest_of([self.recipe, self.fingerprint.declared.hex(), self.input.digest])


class Document(Model):
    format: str = FORMAT_NAME
    version: int = FORMAT_VERSION
    requires: tuple[str, ...] = ()


class StoredJob(Document):
    """All that `resume` needs beside the function."""

    job: Job
    settings: dict[str, Any]
    python: str
    working_folder: str
    import_path: tuple[str, ...]
    modules: tuple[str, ...]
    users_packages: tuple[str, ...] = ()
    module_files: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    input_schema: Base64 = b""
    """So that the finished rows can be read without the input."""
    is_trial: bool = False


class StopReport(Document):
    """Why the last run of a job ended, if it lived to say so."""

    reason: str
    failures: tuple[Failure, ...]


class PastJob(Model):
    """A job in a result's history."""

    id: str
    function: str
    started_ns: int
    seconds: float | None
    rows_run: int
    rows_reused: int
    bytes_written: int


class Group(Model):
    """Columns whose values lie in the same files, end to end."""

    columns: tuple[tuple[str, str], ...]
    """Each with its name in the files."""
    parts: tuple[Part, ...]
    numbers: Part | None = None
    """Each row's `PLACE`. Without it, the rows are all those of the parts."""

    @property
    def files(self) -> tuple[Part, ...]:
        return (*self.parts, self.numbers) if self.numbers else self.parts

    @property
    def rows(self) -> int:
        return self.numbers.rows if self.numbers else sum(part.rows for part in self.parts)


class Layers(Model):
    """A result that stores only what its job made, and links the rest."""

    segments: tuple[Segment, ...]
    groups: tuple[Group, ...]
    durable: bool

    @property
    def files(self) -> dict[Part, bool]:
        linked = {part: self.durable for group in self.groups for part in group.files}
        return linked | files_of(self.segments)


def files_of(segments: Iterable[Segment]) -> dict[Part, bool]:
    """Each with whether it has been synced."""
    return {part: segment.durable for segment in segments for part in segment.files}


class Manifest(Document):
    id: str
    job: Job
    arrow_schema: Base64
    failures: tuple[Failure, ...]
    segments: tuple[Segment, ...]
    """Whole and plain. Empty while there are only layers."""
    layers: Layers | None = None
    history: tuple[PastJob, ...] | None = None
    """None from a release that kept none."""

    @property
    def computed(self) -> tuple[Segment, ...]:
        """The segments as the job left them."""
        return self.layers.segments if self.layers else self.segments

    @property
    def rows(self) -> int:
        return sum(segment.rows for segment in self.computed)

    @property
    def files(self) -> dict[Part, bool]:
        return files_of(self.segments) | (self.layers.files if self.layers else {})

    @property
    def shard_names(self) -> list[str]:
        return [part.path for segment in self.segments for part in segment.parts]

    @property
    def file_names(self) -> set[str]:
        return {part.path for part in self.files}

    @property
    def references(self) -> set[str]:
        in_segments = (reference for segment in self.computed for reference in segment.reads or ())
        return {*self.job.basis.named, *self.job.basis.inputs, *in_segments}

    @model_validator(mode="after")
    def _check(self) -> Manifest:
        try:
            columns = tuple(schema_from_bytes(self.arrow_schema).names)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"its schema is unreadable ({error})") from None
        if self.segments or not self.layers:
            self._check_tiling(self.segments)
        for segment in self.segments:
            if segment.is_layered or any(part.columns != columns for part in segment.parts):
                raise ValueError(f"the shard at row {segment.start} does not list the schema's columns")
        if len(set(names := self.shard_names)) < len(names):
            raise ValueError("it lists a shard twice")
        if self.layers:
            self._check_tiling(self.layers.segments)
            self._check_groups(self.layers.groups, columns)
        return self

    def _check_tiling(self, segments: Sequence[Segment]) -> None:
        reached = 0
        for segment in segments:
            check_segment(segment)
            if segment.start != reached or segment.missing:
                raise ValueError(f"its segments do not meet at row {reached}")
            reached = segment.stop
        if reached != self.job.input.rows:
            raise ValueError(f"its segments cover {reached} of {self.job.input.rows} rows")

    def _check_groups(self, groups: Sequence[Group], columns: Sequence[str]) -> None:
        for part in (part for group in groups for part in group.files):
            _check_shard_name(part.path)
        if sorted(name for group in groups for name, _ in group.columns) != sorted(columns):
            raise ValueError("its groups do not hold the schema's columns")
        if not {self.rows}.issuperset(group.rows for group in groups):
            raise ValueError("a group miscounts its rows")


class Publication(Document):
    manifest: Manifest
    replaced: tuple[str, ...]
    """The old result's shards, to delete once the new manifest stands."""

    @model_validator(mode="after")
    def _check(self) -> Publication:
        for name in self.replaced:
            _check_shard_name(name)
        return self


class ForeignDocument(CorruptDataError):
    """A file has one of our names, but is someone else's."""


def check_segment(segment: Segment) -> None:
    for part in segment.files:
        _check_shard_name(part.path)
    counts = [part.rows for part in segment.parts]
    totals = {segment.numbers.rows} if segment.numbers else set()
    if not segment.is_reordered and (counts or not segment.passed):
        totals.add(sum(counts))
    if segment.runs:
        totals.add(sum(rows for _, _, rows in segment.runs))
    if not 0 <= segment.start <= segment.stop or min(counts, default=0) < 0 or totals - {segment.rows}:
        raise ValueError(f"the segment at row {segment.start} miscounts its rows")


def _check_shard_name(name: str) -> None:
    if not SHARD_NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not the name of a shard inside the folder")


def to_bytes(document: Document) -> bytes:
    """The first key is a checksum of the whole file, taken with its own digits at zero."""
    data = json.dumps({"checksum": _BLANK_CHECKSUM, **document.model_dump()}).encode() + b"\n"
    return data.replace(_BLANK_CHECKSUM.encode(), str(Checksum(data)).encode(), 1)


def matches_checksum(data: bytes) -> bool:
    entry = _CHECKSUM_ENTRY.match(data)
    return bool(
        entry and str(Checksum(data.replace(entry[1], _BLANK_CHECKSUM.encode(), 1))).encode() == entry[1]
    )


D = TypeVar("D", bound=Document)


def read_document(kind: type[D], path: AnyPath) -> D | None:
    """None if there is no such file."""
    try:
        data = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except StorageError:
        raise
    except OSError as error:
        raise CorruptDataError(f"cannot read {path}: {error.strerror}. Check its permissions.") from error
    except (ValueError, RecursionError) as error:
        raise _malformed(path, f"it is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT_NAME:
        raise ForeignDocument(f"{path} was not written by arrow-mapper, or is damaged.")
    version, requires = data.get("version"), data.get("requires")
    if type(version) is not int or version < 1 or not isinstance(requires, list):
        raise _malformed(path, "it has no valid format version")
    unknown = [feature for feature in map(str, requires) if feature not in KNOWN_FEATURES]
    if version > FORMAT_VERSION or unknown:
        what = f"the feature {unknown[0]!r}" if unknown else f"format version {version}"
        raise CorruptDataError(
            f"{path} is of a newer format: it uses {what}. Upgrade arrow-mapper to open it."
        )
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise _malformed(
            path, f"{where}: " * bool(where) + first["msg"].removeprefix("Value error, ")
        ) from None


def manifest_in(layout: Layout) -> Manifest | None:
    """A copy of a cached result's folder has only its plain shards."""
    manifest = read_document(Manifest, layout.manifest)
    if manifest and manifest.layers and manifest.segments and not layout.present_layers:
        return manifest.model_copy(update={"layers": None})
    return manifest


def _malformed(path: AnyPath, reason: str) -> CorruptDataError:
    return CorruptDataError(
        f"{path} is damaged: {reason}. Restore it from a copy, or delete its folder and run the job again."
    )
