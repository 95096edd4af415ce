"""`mapper demo`: a real map over the source of Python's standard library."""

import ast
import sysconfig
import tempfile
import warnings
from pathlib import Path
from typing import Any

from ..api.loading import load
from ..api.pool import Pool

_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
SHOWN_FILES = 5


def outline(row: dict[str, Any]) -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(row["source"])
    nodes = list(ast.walk(tree))
    return {
        "lines": row["source"].count(b"\n"),
        "functions": [
            node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        ],
        "summary": (ast.get_docstring(tree) or "").partition("\n")[0] or None,
    }


def demo() -> bool:
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path.relative_to(library) for path in library.glob("*.py")]
    for folder in library.iterdir():
        if folder.is_dir() and folder.name not in _NOT_THE_LIBRARY:
            paths += [path.relative_to(library) for path in folder.rglob("*.py")]
    paths = sorted(path for path in paths if _NOT_THE_LIBRARY.isdisjoint(path.parts))
    files = load([{"path": str(path), "source": (library / path).read_bytes()} for path in paths])

    with tempfile.TemporaryDirectory(prefix="mapper-demo-") as cache_dir, Pool(cache_dir=cache_dir) as pool:
        print(
            f"Parsing {len(files):,} files of the standard library on {pool.config.workers} workers.",
            flush=True,
        )
        outlined = pool.map(outline, files, remove_columns="source")
        print(f"\n{outlined}\n\nThe files with the most functions:")
        for row in sorted(outlined, key=lambda row: -len(row["functions"]))[:SHOWN_FILES]:
            print(f"  {len(row['functions']):5,}  {row['path']}")
        print("\nThe same call again finds the stored result:", flush=True)
        pool.map(outline, files, remove_columns="source")
    return True
