"""Open a stored job's input again, from its description."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ..errors import CorruptDataError, InputError
from .files import open_files
from .fragment import Stamp
from .memory import is_intact, open_spilled, spilled_path
from .results import finished_manifest, is_result, result_source
from .source import Source
from .views import Projection


def restore(description: dict[str, Any], spill_folder: Path) -> Source:
    """Raises `InputError` unless the rows are still those that were described."""
    kind = description.get("kind")
    if kind == "files":
        for file in description["files"]:
            Stamp(file["path"], file["size"], file["mtime_ns"]).check()
        return open_files([file["path"] for file in description["files"]])
    if kind == "result":
        folder = Path(description["path"])
        manifest = finished_manifest(folder) if is_result(folder) else None
        if manifest is None or manifest.id != description["id"]:
            raise InputError(
                f"the input {folder} has been moved or replaced since the job began. Put it back."
            )
        return result_source(folder, manifest)
    if kind == "memory":
        path = spilled_path(spill_folder, description)
        if not is_intact(path):
            raise InputError(
                f"the job's copy of its input, {path}, is not whole. Run the original call again."
            )
        return open_spilled(path)
    if kind == "columns":
        return Projection(restore(description["of"], spill_folder), dict(description["names"]))
    raise CorruptDataError(f"the job's input is of an unknown kind, {kind!r}. Upgrade arrow-mapper.")


def without_locations(description: Any) -> Any:
    """What identifies the rows. A result is the same result wherever it has been moved."""
    if isinstance(description, list):
        return [without_locations(item) for item in description]
    if not isinstance(description, dict):
        return description
    skipped = "path" if description.get("kind") == "result" else None
    return {key: without_locations(value) for key, value in description.items() if key != skipped}
