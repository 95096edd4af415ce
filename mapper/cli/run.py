"""`mapper run`: `python`, with `datasets` patched. The script has this process, and so its signals and status."""

import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ..dropin.patch import patch_datasets
from ..messages import printable


def run(program: list[str], is_module: bool, all_calls: bool) -> int:
    program = program[program[:1] == ["--"] :]
    if not program or not (is_module or os.path.exists(program[0])):
        problem = f"there is no file {program[0]}" if program else "nothing to run"
        print(f"mapper: {printable(problem)}. Give a script, or -m and a module.", file=sys.stderr)
        return 2
    patch_datasets(all_calls)
    name, sys.argv[:] = program[0], program
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    if is_module:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif os.path.isdir(name):
        runpy.run_path(name, run_name="__main__")
    else:
        _run_file(os.path.abspath(name))
    return 0


def _run_file(path: str) -> None:
    """`runpy` would give `__file__` as it was typed, which is wrong once the script changes its folder."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = path, (loader := SourceFileLoader("__main__", path))
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
