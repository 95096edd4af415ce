"""The pool that runs jobs."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from .config import Config, combine
from .dataset.dataset import Dataset
from .dataset.formats import Format, checked_format
from .dataset.loading import as_dataset
from .errors import PoolClosedError
from .job import options, run
from .job.interrupts import StopRequest
from .job.options import Computation, Execution, IfChanged, OnError
from .job.runtime import Runtime
from .sources.views import check_columns
from .task.spec import Payload
from .validation import declared_schema
from .values.kinds import schema_to_bytes

CLOSE_WAIT_SECONDS = 5.0


class Pool:
    """Runs jobs in worker processes. One pool serves many jobs, from several threads at once.

    `config` is a `Config` or the path of a TOML file; `settings` win over it. No process starts before
    the first job. `close()`, leaving `with`, or the interpreter's exit ends them all.
    """

    def __init__(self, config: Config | str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._runtime = Runtime(combine(config, settings))
        self._jobs: set[StopRequest] = set()
        self._changed = threading.Condition()
        self._is_closed = False
        self._end_processes = weakref.finalize(self, self._runtime.launcher.close)

    @property
    def config(self) -> Config:
        """The settings in force."""
        return self._runtime.config

    def map(
        self,
        fn: Callable[..., Any],
        dataset: Any,
        *,
        batched: bool = False,
        batch_size: int | Literal["auto"] = "auto",
        format: Format | None = None,
        input_columns: str | Sequence[str] | None = None,
        remove_columns: str | Sequence[str] | None = None,
        with_indices: bool = False,
        with_rank: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        schema: pa.Schema | Mapping[str, pa.DataType] | None = None,
        version: str | None = None,
        output: str | os.PathLike[str] | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = 1000,
        retries: int = 0,
        timeout: float | None = None,
        if_changed: IfChanged = "error",
        cache: bool = True,
        desc: str | None = None,
    ) -> Dataset:
        """Call `fn` on every row, or batch, of `dataset`, and merge what it returns into the row.

        A repeated call returns the stored result, and an unfinished one goes on where it stopped.

        Args:
            fn: Any callable. It gets the row as a dict, and returns a mapping of new or changed columns.
            dataset: A `Dataset`, or anything that `load` takes.
            batched: Give `fn` a mapping of columns. It may then return any number of rows.
            batch_size: Rows a batch. "auto" is 1,000, or fewer where those would pass 32 MB.
            format: What `fn` gets. The default is the dataset's format, which the result keeps.
            input_columns: Pass these as positional arguments instead of the row.
            remove_columns: Drop these after `fn` has seen them, unless it assigns or returns them.
            with_indices: Also pass the row's index, or the batch's indices.
            with_rank: Also pass the worker's slot, from 0 to `workers - 1`.
            fn_kwargs: Keyword arguments of `fn`.
            schema: Arrow types for some or all output columns.
            version: Stands in for `fn`, its captured values and `fn_kwargs` in the job's identity.
            output: The result's folder. The default is in the cache.
            on_error: On a failed row, "raise" stops, "defer" raises once the rest is done, and "skip"
                leaves the row out and lists it in the result's `failures`.
            max_errors: With "defer" or "skip", raise beyond this many. None is no limit.
            retries: Further tries after `fn` raises or times out.
            timeout: Seconds for one call of `fn`.
            if_changed: Where `output` holds another job: "error", "restart", or "keep" its finished rows.
            cache: False computes everything again.
            desc: The progress bar's label.

        Raises:
            MapError: Rows failed.
            SchemaError: Results cannot share a type, or a value cannot be stored.
            InputError: The input cannot be read, or changed during the job.
            OutputError: The output holds something else, or cannot be written.
        """
        with self._job() as stop:
            options.check_is_callable(fn)
            data = as_dataset(dataset, self.config)
            computation = options.checked(
                Computation,
                {
                    "batched": batched,
                    "batch_size": batch_size,
                    "format": checked_format(format or data._format),
                    "input_columns": input_columns,
                    "remove_columns": () if remove_columns is None else remove_columns,
                    "with_indices": with_indices,
                    "with_rank": with_rank,
                    "version": version,
                },
            )
            execution = options.checked(
                Execution,
                {
                    "on_error": on_error,
                    "max_errors": max_errors,
                    "retries": retries,
                    "timeout": timeout,
                    "if_changed": if_changed,
                    "cache": cache,
                    "desc": desc,
                    "result_format": data._format,
                },
            )
            check_columns(computation.input_columns or (), data.schema, "input_columns")
            check_columns(computation.remove_columns, data.schema, "remove_columns")
            payload = Payload(fn, options.keyword_arguments(fn_kwargs))
            options.check_signature(payload, computation)
            declared, folder = schema_to_bytes(declared_schema(schema)), options.output_folder(output)
            request = run.Request(payload, data._source, computation, declared, execution, folder)
            return run.run(request, self._runtime, stop)

    def resume(self, path: str | os.PathLike[str]) -> Dataset:
        """Finish the job stored at `path`. This runs the stored function: use it only on folders you trust."""
        with self._job() as stop:
            return run.resume(Path(os.path.abspath(os.path.expanduser(path))), self._runtime, stop)

    @contextlib.contextmanager
    def _job(self) -> Iterator[StopRequest]:
        stop = StopRequest()
        with self._changed:
            if self._is_closed:
                raise PoolClosedError(
                    "the pool is closed. Make a new one, or run the job inside its `with` block."
                )
            self._jobs.add(stop)
        try:
            yield stop
        finally:
            with self._changed:
                self._jobs.remove(stop)
                self._changed.notify_all()

    def close(self) -> None:
        """End all the pool's processes. Running jobs stop and keep their shards; results stay usable."""
        with self._changed:
            self._is_closed = True
            for stop in self._jobs:
                stop.reason = PoolClosedError(
                    "the pool was closed during the job. The same call goes on from here."
                )
            self._changed.wait_for(lambda: not self._jobs, CLOSE_WAIT_SECONDS)
        self._end_processes()

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Pool(workers={self.config.workers}{', closed' if self._is_closed else ''})"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Pool belongs to the process that made it")
