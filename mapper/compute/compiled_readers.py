"""Libraries that open files in compiled code, which raises no audit event. Their ways in are wrapped."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_WAYS_IN = {
    "av": ("open",),
    "cv2": ("imread", "imreadmulti"),
    "h5py": ("File.__init__",),
    "polars": ("read_csv", "read_parquet"),
    "pyarrow.parquet": ("ParquetFile.__init__", "ParquetDataset.__init__"),
    "safetensors.numpy": ("load_file",),
    "safetensors.torch": ("load_file",),
    "soundfile": ("SoundFile.__init__",),
    "torchvision.io.image": ("read_file",),
}
"""Each takes the path first. A class itself is never replaced, since that would break `isinstance`."""
_PATH_KEYWORDS = ("file", "filename", "name", "path", "path_or_paths", "source")
_WRITING_MODE = re.compile(r"[wx][-+b]*")
_UPDATING_MODE = re.compile(r"a[+b]*|rb?\+b?")


class CompiledReaders:
    """While it is on, `tell` gets the arguments of an `open` event, on the stack of the call."""

    def __init__(self, tell: Callable[[Any, object, int], None]) -> None:
        self._tell = tell
        self._wrapped: list[tuple[Any, str, Any]] = []

    def turn_on(self) -> None:
        sys.meta_path.insert(0, self)
        for name in _WAYS_IN.keys() & sys.modules.keys():
            self._wrap(name)

    def turn_off(self) -> None:
        """In the caller, a function that was imported by name must pickle by that name again."""
        sys.meta_path.remove(self)
        while self._wrapped:
            setattr(*self._wrapped.pop())

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        """For a library that is imported later."""
        spec = PathFinder.find_spec(name, path) if name in _WAYS_IN else None
        if spec is None or (loader := spec.loader) is None or "-packages" not in (spec.origin or ""):
            return None
        execute = loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            self._wrap(name)

        loader.exec_module = execute_and_wrap  # type: ignore[method-assign]
        return spec

    def _wrap(self, module_name: str) -> None:
        for way in _WAYS_IN[module_name]:
            class_name, _, name = way.rpartition(".")
            module = sys.modules.get(module_name)
            owner = getattr(module, class_name, None) if class_name else module
            if original := getattr(owner, "__dict__", {}).get(name):
                self._wrapped.append((owner, name, original))
                setattr(owner, name, self._telling(original, skipped=bool(class_name)))

    def _telling(self, original: Callable[..., Any], skipped: int) -> Callable[..., Any]:
        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            given = [*arguments[skipped:], *(keywords[name] for name in _PATH_KEYWORDS if name in keywords)]
            if given and isinstance(given[0], str | os.PathLike):
                self._tell(given[0], None, _flags_of(keywords.get("mode", given[1] if given[1:] else "")))
            return original(*arguments, **keywords)

        return wrapper


def _flags_of(mode: object) -> int:
    text = mode if isinstance(mode, str) else ""
    return (
        os.O_WRONLY if _WRITING_MODE.fullmatch(text) else os.O_RDWR if _UPDATING_MODE.fullmatch(text) else 0
    )
