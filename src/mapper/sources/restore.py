"""Open a stored job's input again, from its description."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import CorruptDataError, InputError
from ..storage.paths import AnyPath, each, is_remote, parse_path
from ..values.kinds import schema_from_bytes
from .files import FileOptions, open_files
from .joined import join
from .memory import is_intact, open_spilled
from .results import finished_manifest, is_result, result_source
from .settings import LoadSettings
from .source import Source
from .stamps import Stamp
from .views import Cast, Projection, Selection


def restore(description: dict[str, Any], spill_folder: AnyPath, settings: LoadSettings) -> Source:
    """Raises `InputError` unless the rows are still those that were described."""

    def inner() -> Source:
        return restore(description["of"], spill_folder, settings)

    def spilled(suffix: str) -> AnyPath:
        path = spill_folder / f"{description['digest']}.{suffix}"
        if not is_intact(path):
            raise InputError(
                f"the job's copy of its input, {path}, is not whole. Run the original call again."
            )
        return path

    match description.get("kind"):
        case "files":
            stamps = list(map(Stamp.described_by, description["files"]))
            each(Stamp.check, stamps, remote=is_remote(stamps[0].path))
            options = FileOptions(description.get("file_format"), _schema_in(description))
            return open_files(
                [file.get("name", file["path"]) for file in description["files"]], options, settings
            )
        case "result":
            folder = parse_path(description["path"])
            manifest = finished_manifest(folder) if is_result(folder) else None
            if manifest is None or manifest.id != description["id"]:
                raise InputError(
                    f"the input {folder} has been moved or replaced since the job began. Put it back."
                )
            return result_source(folder, manifest, settings)
        case "memory":
            return open_spilled(spilled("arrows"))
        case "columns":
            return Projection(inner(), dict(description["names"]))
        case "cast":
            return Cast(inner(), _schema_in(description))
        case "range":
            return Selection(inner(), range(*description["range"]))
        case "rows":
            return Selection(inner(), np.frombuffer(spilled("indices").read_bytes(), "<i8"))
        case "concat":
            return join([restore(part, spill_folder, settings) for part in description["of"]])
    raise CorruptDataError(
        f"the job's input is of an unknown kind, {description.get('kind')!r}. Upgrade arrow-mapper."
    )


def _schema_in(description: dict[str, Any]) -> pa.Schema:
    return (
        schema_from_bytes(base64.b64decode(description["schema"]))
        if "schema" in description
        else pa.schema([])
    )


def without_locations(description: Any) -> Any:
    """What identifies the rows. A result is the same result wherever it has been moved."""
    if isinstance(description, list):
        return [without_locations(item) for item in description]
    if not isinstance(description, dict):
        return description
    skipped = "path" if description.get("kind") == "result" else None
    return {key: without_locations(value) for key, value in description.items() if key != skipped}
