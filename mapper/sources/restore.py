"""Open a stored job's input again, from its description."""

import base64
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import CorruptDataError, InputError
from ..fs.interface import AnyPath, Stamp
from ..fs.paths import fs_of, parse_path
from ..values.kinds import schema_from_bytes
from .files import open_files
from .memory import is_intact, open_spilled
from .options import FileOptions, LoadSettings
from .results import finished_manifest, is_result, result_source
from .source import Source
from .views.beside import set_beside
from .views.columns import Cast, FeatureCast, Projection
from .views.joined import join
from .views.rows import Selection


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
            files = description["files"]
            fs_of(files[0]["path"]).each(lambda file: _stamp_in(file).check(), files)
            options = FileOptions.described_by(description)
            paths = [file.get("name", file["path"]) for file in files]
            partitions = [dict(file.get("partition", ())) for file in files]
            return open_files(
                paths, options, settings, partitions, any("has_index" in file for file in files)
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
        case "cast" | "features":
            view = Cast if description["kind"] == "cast" else FeatureCast
            return view(inner(), schema_from_bytes(base64.b64decode(description["schema"])))
        case "range":
            return Selection(inner(), range(*description["range"]))
        case "rows":
            return Selection(inner(), np.frombuffer(spilled("indices").read_bytes(), "<i8"))
        case "beside":
            return set_beside([restore(part, spill_folder, settings) for part in description["of"]])
        case "concat":
            return join([restore(part, spill_folder, settings) for part in description["of"]])
    raise CorruptDataError(
        f"the job's input is of an unknown kind, {description.get('kind')!r}. Upgrade arrow-mapper."
    )


def _stamp_in(file: dict[str, Any]) -> Stamp:
    kind = fs_of(file["path"]).stamp_type
    return kind(*(file[field.name] for field in dataclasses.fields(kind)))


def without_locations(description: Any) -> Any:
    """What identifies the rows. A result is the same wherever it has been moved, and row numbers whoever chose them."""
    if isinstance(description, list):
        return [without_locations(item) for item in description]
    if not isinstance(description, dict):
        return description
    skipped = "path" if description.get("kind") == "result" else "chosen_by"
    return {key: without_locations(value) for key, value in description.items() if key != skipped}


def input_files(description: Any) -> list[str]:
    """The paths of the user's files in a description."""
    if isinstance(description, list):
        return [path for part in description for path in input_files(part)]
    return [file["path"] for file in description.get("files", ())] + input_files(description.get("of", []))


def files_end_to_end(description: dict[str, Any]) -> list[dict[str, Any]]:
    """The files, if the source's rows are just theirs, in order."""
    is_of_columns = description["kind"] in ("columns", "cast", "features")
    return files_end_to_end(description["of"]) if is_of_columns else description.get("files", [])


def results_in(description: Any, under: Sequence[str] = ("of",)) -> list[dict[str, Any]]:
    """The descriptions of the results among an input's sources."""
    if isinstance(description, list):
        return [result for part in description for result in results_in(part, under)]
    if description["kind"] == "result":
        return [description]
    return results_in([description.get(key, []) for key in under], under)
