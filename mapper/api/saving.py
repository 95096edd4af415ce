"""`Dataset.save`: a job that changes no row, run in the caller."""

import os
from pathlib import Path

import pyarrow as pa

from ..compute.plan import SAVE_VERSION
from ..config import Config
from ..coordinator.interrupts import StopRequest
from ..coordinator.run import run
from ..coordinator.runtime import Runtime
from ..errors import OutputError
from ..fs.paths import for_user
from ..plan.fingerprint import DEFAULT_BATCH_ROWS
from ..plan.request import requests_for
from ..plan.takeover import AnotherJob
from ..sources.results import result_source
from ..sources.source import Source
from ..values.formats import NO_OPTIONS, Format


def _unchanged(batch: pa.Table) -> None:
    pass


def save(source: Source, format: Format, path: str | os.PathLike[str]) -> tuple[Source, Format, Path | str]:
    config = Config(workers=0, shard_size="auto")
    options = {"batched": True, "format": "arrow", "version": SAVE_VERSION, "output": path, "desc": "save"}
    # Off the grid, batches are as large as is quick. On it, a few rows stay in one shard.
    feed = "any_rows" if source.rows > DEFAULT_BATCH_ROWS else "batches"
    [request] = requests_for(
        "map", _unchanged, lambda: {None: (source, format, NO_OPTIONS)}, options, config, feed=feed
    )
    try:
        root, manifest, _ = run(request, Runtime(config), StopRequest())
    except AnotherJob:
        raise OutputError(f"{path} holds other rows. Choose another folder, or delete it first.") from None
    return result_source(root, manifest, config), format, for_user(root)
