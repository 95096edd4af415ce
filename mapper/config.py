"""A pool's settings, from arguments, `MAPPER_*` variables and TOML."""

import difflib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, SettingsConfigDict

from mapper_workers.limits import usable_cpus

from .errors import OptionError, suggest
from .validation import Count, NotBool, PositiveCount, option_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

VARIABLE_PREFIX = "MAPPER_"
DEFAULT_FILE = Path("mapper.toml")
MIN_MEMORY_LIMIT_BYTES = 10**6
MIN_GPU_SHARE = 0.001


class Config(BaseSettings):
    """A pool's settings. Arguments win over `MAPPER_*` variables, and those over `./mapper.toml`.

    A misspelt or impossible setting is a `ValueError` that names it.
    """

    model_config = SettingsConfigDict(
        env_prefix=VARIABLE_PREFIX, env_ignore_empty=True, extra="forbid", frozen=True
    )

    workers: Count = Field(default_factory=usable_cpus)
    """Most worker processes at once, across jobs. 0 runs the function in the caller, for a debugger."""
    shard_size: Literal["auto"] | PositiveCount = "auto"
    """Input rows a shard. "auto" follows measured time and bytes."""
    memory_limit: Literal["auto"] | Annotated[ByteSize, NotBool] = "auto"
    """A worker's own memory, such as "2GB". "auto" shares out what the machine or cgroup has."""
    cache_dir: Path = Field(default_factory=lambda: platformdirs.user_cache_path("arrow-mapper"))
    """Where results without `output=` go."""
    progress: bool = True
    """False is silent."""
    durable: bool = True
    """Whether shards reach the disk before they count. False skips fsync."""
    gpus_per_worker: Annotated[float, Field(ge=0, allow_inf_nan=False), NotBool] = 0
    """Whole, or a fraction. Sets each worker's visible devices, and caps `workers` to fit."""
    start_method: Literal["auto", "fork", "spawn"] = "auto"
    """"fork" starts workers from a clean template, never from the caller. "auto" does where that is safe."""
    backend: Literal["local", "ray"] = "local"
    """"ray" runs the workers on a Ray cluster. `workers` then defaults to the cluster's CPUs."""
    address: Annotated[str, Field(min_length=1)] | None = None
    """Of the Ray cluster. None uses the caller's connection, or starts a local cluster."""

    def __init__(self, **settings: Any) -> None:
        _check_variables()
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise option_error(error, "setting", type(self).model_fields) from None
        # One from a variable or a file may be there for the pools that do use Ray.
        if settings.get("address") is not None and "backend" not in self.model_fields_set:
            raise OptionError("address is that of a Ray cluster, so it needs backend='ray'.")

    @field_validator("cache_dir")
    @classmethod
    def _absolute(cls, folder: Path) -> Path:
        return Path(os.path.abspath(folder.expanduser()))

    @field_validator("memory_limit")
    @classmethod
    def _has_unit(cls, limit: Any) -> Any:
        if limit != "auto" and limit < MIN_MEMORY_LIMIT_BYTES:
            raise ValueError("is in bytes unless it has a unit, and should be a size such as '2GB'")
        return limit

    @field_validator("gpus_per_worker")
    @classmethod
    def _whole_or_fraction(cls, count: float) -> float:
        if (count > 1 and count % 1) or 0 < count < MIN_GPU_SHARE:
            raise ValueError(f"should be a whole number, or a fraction from {MIN_GPU_SHARE} to 1")
        return count

    @classmethod
    def settings_customise_sources(cls, settings_cls: type[BaseSettings], **sources: Any) -> Any:  # type: ignore[override]
        from_file = _read_toml(DEFAULT_FILE) if DEFAULT_FILE.is_file() else {}
        return sources["init_settings"], sources["env_settings"], InitSettingsSource(settings_cls, from_file)


def combine(config: Config | str | os.PathLike[str] | None, settings: dict[str, Any]) -> Config:
    if isinstance(config, Config):
        base = {name: getattr(config, name) for name in config.model_fields_set}
    elif isinstance(config, str | os.PathLike):
        base = _read_toml(Path(config).expanduser())
    elif config is None:
        base = {}
    else:
        raise OptionError(
            f"config={config!r} is not a Config or a TOML file's path. Name settings: Pool(workers=8)."
        )
    return Config(**{**base, **settings})


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        # Windows editors add a byte-order mark, and PowerShell writes UTF-16.
        settings = tomllib.loads(data.decode(json.detect_encoding(data)))
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read settings from {path}: {error}") from None
    for name in settings.keys() - Config.model_fields.keys():
        raise OptionError(
            f"there is no setting {name!r}, which {path} has. {suggest(name, Config.model_fields)}"
        )
    if isinstance(folder := settings.get("cache_dir"), str):
        settings["cache_dir"] = path.parent / os.path.expanduser(folder)
    return settings


def _check_variables() -> None:
    """Only near misses are refused: another program may use the same prefix."""
    for variable in os.environ:
        name = variable.upper().removeprefix(VARIABLE_PREFIX).lower()
        if variable.upper().startswith(VARIABLE_PREFIX) and name not in Config.model_fields:
            for close in difflib.get_close_matches(name, Config.model_fields, n=1, cutoff=0.75):
                raise OptionError(
                    f"there is no setting {variable}. Did you mean {VARIABLE_PREFIX}{close.upper()}?"
                )
