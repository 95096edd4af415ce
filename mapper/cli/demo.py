"""`mapper demo`: a pipeline over the source of Python's standard library, edited and run again."""

import ast
import sysconfig
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from ..api.dataset import Dataset
from ..api.loading import concat, load
from ..api.pool import Pool
from ..messages import bytes_text

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
SHOWN_FILES = 5
LATE_FILES = 20


def count_lines(row: dict[str, Any]) -> dict[str, Any]:
    return {"lines": sum(bool(line.strip()) for line in row["source"].splitlines())}


def is_long(row: dict[str, Any], least: int) -> bool:
    return bool(row["lines"] >= least)


def outline(row: dict[str, Any]) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = ast.walk(ast.parse(row["source"]))
    return {
        "functions": [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    }


def _library_files() -> list[dict[str, Any]]:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path.relative_to(library) for path in library.glob("*.py")]
    for folder in library.iterdir():
        if folder.is_dir() and folder.name not in _NOT_THE_LIBRARY:
            paths += [path.relative_to(library) for path in folder.rglob("*.py")]
    paths = sorted(path for path in paths if _NOT_THE_LIBRARY.isdisjoint(path.parts))
    return [{"path": str(path), "source": (library / path).read_bytes()} for path in paths]


def _run(title: str, pool: Pool, files: Dataset, least: int) -> Dataset:
    print(f"\n{title}", flush=True)
    started = time.time()
    long = pool.filter(is_long, pool.map(count_lines, files), fn_kwargs={"least": least})
    outlined: Dataset = pool.map(outline, long)
    for step in outlined.history:
        cost = f"{step.rows_run:5,} rows run, {step.rows_reused:5,} reused, {bytes_text(step.bytes_written)} written"
        print(f"  {step.function:12} {cost if step.started.timestamp() >= started else 'already computed'}")
    print(f"  {time.time() - started:.1f} s in all", flush=True)
    return outlined


def demo() -> bool:
    rows = _library_files()
    files, late = load(rows[LATE_FILES:]), load(rows[:LATE_FILES])
    with (
        tempfile.TemporaryDirectory(prefix="mapper-demo-") as cache_dir,
        Pool(cache_dir=cache_dir, progress=False) as pool,
    ):
        print(
            f"Count the lines of Python's own files and parse the long ones, on {pool.config.workers} workers."
        )
        _run(f"The first run, on {len(files):,} files:", pool, files, least=50)
        _run("The threshold moves from 50 lines to 40:", pool, files, least=40)
        outlined = _run(f"{LATE_FILES} more files arrive:", pool, concat([late, files]), least=40)
        print("\nThe files with the most functions:")
        for row in sorted(outlined.remove_columns("source"), key=lambda row: -len(row["functions"]))[
            :SHOWN_FILES
        ]:
            print(f"  {len(row['functions']):5,}  {row['path']}")
    return True
