"""How files are to be read."""

from __future__ import annotations

import base64
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from ..errors import OptionError, suggest
from ..values.kinds import schema_from_bytes, schema_to_bytes
from .names import FILE_FORMATS, format_by_name, kind_by_name


@dataclass(frozen=True)
class FileOptions:
    declared: pa.Schema = dataclasses.field(default_factory=lambda: pa.schema([]))
    file_format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    json_paths: tuple[tuple[str | None, ...], ...] = ()
    """Fields that must be `Json` because they differ among several files. Not the user's to give."""

    def __post_init__(self) -> None:
        if self.file_format is not None and self.file_format not in FILE_FORMATS:
            raise OptionError(
                f"there is no file_format {self.file_format!r}. {suggest(self.file_format, FILE_FORMATS)}"
            )
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise OptionError(
                f"there is no encoding {self.encoding!r}. Name one as Python does: 'cp1251'."
            ) from None
        mark = "," if self.delimiter is None else self.delimiter
        if not isinstance(mark, str) or len(mark) != 1 or mark in '"\r\n\0':
            raise OptionError(
                f"delimiter={mark!r} is not valid: it should be one character, such as ';' or '\\t'."
            )

    def format_of(self, path: str) -> str | None:
        return self.file_format or format_by_name(path) or (self.delimiter and "csv") or kind_by_name(path)

    def describe(self) -> dict[str, str]:
        """Only those that were given, so that a new one changes no stored job's identity."""
        schema = base64.b64encode(schema_to_bytes(self.declared)).decode() if len(self.declared) else None
        given = {**vars(self), "declared": None, "schema": schema}
        return {name: value for name, value in given.items() if value}

    @classmethod
    def described_by(cls, description: Mapping[str, Any]) -> FileOptions:
        given = {
            one.name: description[one.name] for one in dataclasses.fields(cls) if one.name in description
        }
        if "schema" in description:
            given["declared"] = schema_from_bytes(base64.b64decode(description["schema"]))
        return cls(**given)


class LoadSettings(Protocol):
    """What loading needs from a pool's settings."""

    @property
    def cache_dir(self) -> Path: ...

    @property
    def progress(self) -> bool: ...
