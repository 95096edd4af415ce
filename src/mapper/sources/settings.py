"""What loading needs from a pool's settings."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol


class LoadSettings(Protocol):
    @property
    def cache_dir(self) -> Path: ...

    @property
    def progress(self) -> bool: ...
