"""Packages that only some programs need."""

import importlib
from typing import Any

from .errors import MissingPackageError

_INSTALLED_AS = {"PIL.Image": "pillow"}


def needed(module: str, purpose: str, has: str = "__name__") -> Any:
    """The module, in a version that has this attribute, or else an error with the command that installs it."""
    package = _INSTALLED_AS.get(module, module)
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise MissingPackageError(f"{purpose} needs {package}: pip install {package}") from error
    if not hasattr(found, has):
        raise MissingPackageError(f"{purpose} needs a newer {package}: pip install --upgrade {package}")
    return found
