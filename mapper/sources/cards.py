"""The configs in a dataset card: the YAML at the top of a README.md, as the Hugging Face Hub has it."""

import re
from typing import Any, NamedTuple

from ..errors import InputError, suggest
from ..fs.interface import AnyPath
from ..warning import warn

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)


class CardConfig(NamedTuple):
    name: str
    is_default: bool
    patterns: dict[str, list[str]]
    """By split, from the card's folder. Empty if the layout of `folder` is to say."""
    folder: str


def configs_in(folder: AnyPath) -> list[CardConfig]:
    card = folder / "README.md"
    found = _FRONT_MATTER.match(card.read_bytes().decode("utf-8-sig", "replace")) if card.exists() else None
    if not found or "configs" not in found[1]:
        return []
    import yaml

    try:
        listed = yaml.safe_load(found[1]).get("configs") or []
        return [_config(one, len(listed)) for one in listed]
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        warn(f"the configs in {card} cannot be read ({error}), so all the folder's data files are taken.")
        return []


def _config(entry: dict[str, Any], count: int) -> CardConfig:
    patterns: dict[str, list[str]] = {}
    for one in _as_list(entry.get("data_files") or []):
        split, paths = ("train", one) if isinstance(one, str) else (str(one["split"]), one["path"])
        for path in _as_list(paths):
            patterns.setdefault(split, []).append(_inside(entry.get("data_dir"), path))
    name = str(entry.get("config_name", "default"))
    is_default = bool(entry.get("default")) or name == "default" or count == 1
    return CardConfig(name, is_default, patterns, _inside(entry.get("data_dir")))


def _inside(*parts: str | None) -> str:
    if (path := "/".join(filter(None, parts))).startswith("/") or ".." in path.split("/"):
        raise ValueError(f"{path!r} leads out of the folder")
    return "/".join(name for name in path.split("/") if name not in ("", "."))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def no_default(folder: AnyPath, names: list[str]) -> InputError:
    return InputError(
        f"{folder / 'README.md'} has the configs {names}, and no default. Choose one with name=."
    )


def config_named(name: str | None, configs: list[CardConfig], folder: AnyPath) -> CardConfig:
    configs = configs or [CardConfig("default", True, {}, "")]
    for config in configs:
        if config.name == name or (name is None and config.is_default):
            return config
    names = [config.name for config in configs]
    if name is None:
        raise no_default(folder, names)
    raise InputError(f"{folder} has no config {name!r}. {suggest(name, names)}")
