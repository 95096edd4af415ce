"""Replace the two methods, now or once `datasets` is imported. Until one is called, this imports next to nothing."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import datasets_private
from ..coordinator.template_settings import TASK_MODULES, TEMPLATE_ENVIRONMENT
from ..errors import OptionError
from ..warning import warn

METHODS = ("map", "filter")


class _Patch:
    """Also the finder by which it hears of the import."""

    def __init__(self) -> None:
        self.is_on = self.takes_all_calls = False
        self._originals: list[tuple[type, str, Any]] = []
        self._is_finding = False

    def begin(self, all_calls: bool) -> None:
        was_on, self.is_on, self.takes_all_calls = self.is_on, True, all_calls
        if not was_on:
            sys.meta_path.insert(0, self)
            if module := sys.modules.get("datasets"):
                self._apply(module)

    def end(self) -> None:
        self.is_on = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)
        while self._originals:
            setattr(*self._originals.pop())
        if launcher := sys.modules.get("mapper_workers.launcher"):
            launcher.Launcher.close_spare()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != "datasets" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_apply(module: ModuleType) -> None:
                if self.is_on and _is_theirs(spec):
                    _start_template()
                execute(module)
                self._apply(module)

            spec.loader.exec_module = execute_and_apply  # type: ignore[method-assign]
        return spec

    def _apply(self, module: Any) -> None:
        if not (self.is_on and _is_theirs(module.__spec__)) or self._originals:
            return
        if not datasets_private.is_tested(module.__version__):
            first, last = (".".join(map(str, one)) for one in datasets_private.TESTED)
            warn(
                f"datasets {module.__version__} runs all its calls itself, since arrow-mapper is tested with "
                f"{first} to {last}. Install one of those, or a newer arrow-mapper."
            )
            self.end()
            return
        for name in METHODS:
            self._originals.append((module.Dataset, name, original := getattr(module.Dataset, name)))
            setattr(module.Dataset, name, self._in_place_of(original))

    def _in_place_of(self, original: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(original)

        @functools.wraps(original)
        def method(*arguments: Any, **keywords: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__") or ""
            given = _bound(signature, arguments, keywords)
            is_ours = given and (given["num_proc"] is not None or self.takes_all_calls)
            if self.is_on and is_ours and not datasets_private.is_own_call(caller):
                from .calls import on_the_pool

                if (result := on_the_pool(original.__name__, given)) is not None:
                    return result
            return original(*arguments, **keywords)

        return method


def _is_theirs(spec: ModuleSpec | None) -> bool:
    """Many projects have a package of their own by that name."""
    return bool(spec and spec.origin and Path(spec.origin).with_name("arrow_dataset.py").exists())


def _start_template() -> None:
    """Workers need the library too, which their template then imports while the script does."""
    from mapper_workers.launcher import Launcher
    from mapper_workers.limits import usable_cpus

    if sys.platform == "linux":
        preload = (*TASK_MODULES, "mapper.compute.theirs.runners")
        Launcher(usable_cpus(), TEMPLATE_ENVIRONMENT, preload=preload).start_as_spare()
        atexit.register(Launcher.close_spare)


def _bound(
    signature: inspect.Signature, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError:
        return {}
    bound.apply_defaults()
    return bound.arguments


_patch = _Patch()


def patch_datasets(all_calls: bool = False) -> None:
    """Run the `map` and `filter` calls of Hugging Face `datasets` on a pool, if they pass `num_proc`.

    With `all_calls`, those without it too. Each gives what that library gives, and gains resuming, flat memory and
    the row of a crash. One that cannot be matched is left to `datasets`, with a line that says why.
    """
    if not isinstance(all_calls, bool):
        raise OptionError(f"all_calls={all_calls!r} is not valid: it should be True or False.")
    _patch.begin(all_calls)


def unpatch_datasets() -> None:
    """Undo `patch_datasets`. Results stay usable."""
    _patch.end()
