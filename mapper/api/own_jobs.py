"""Run a function of our own as a job, on the pool that a call holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from ..compute.plan import Feed
from ..config import Config
from ..coordinator import run
from ..coordinator.interrupts import StopRequest
from ..coordinator.runtime import Runtime
from ..plan.request import requests_for
from ..sources.results import result_source
from ..sources.source import Source
from ..values.formats import NO_OPTIONS

VERSION = "1"
"""To be raised with any change to what one of these functions gives."""


class OwnJobs(NamedTuple):
    runtime: Runtime
    stop: StopRequest
    split: str | None = None

    @property
    def config(self) -> Config:
        return self.runtime.config

    def label(self, doing: str) -> str:
        return f"{doing} ({self.split})" if self.split else doing

    def publish(
        self,
        doing: str,
        fn: Callable[..., Any],
        source: Source,
        feed: Feed,
        schema: pa.Schema,
        library_version: str = "",
        **options: Any,
    ) -> run.Published:
        """The result has `schema`, and nothing of the input. The options are those of `map`."""
        fixed = {"batched": True, "format": "arrow", "schema": schema, "remove_columns": source.schema.names}
        [request] = requests_for(
            "map",
            fn,
            lambda: {None: (source, "python", NO_OPTIONS)},
            {
                **fixed,
                "with_indices": feed == "windows",
                "reuse": False,
                "desc": self.label(doing),
                **options,
            },
            self.config,
            feed=feed,
            own_version=f"{VERSION} {library_version}".strip(),
        )
        return run.run(request, self.runtime, self.stop)

    def opened(self, published: run.Published) -> Source:
        return result_source(published.root, published.manifest, self.config, prefers_layers=True)
