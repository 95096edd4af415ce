"""The pool that runs jobs."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, TypeVar

import pyarrow as pa

from .config import Config, combine
from .dataset.dataset import Dataset
from .dataset.formats import Format
from .errors import FunctionError, PoolClosedError
from .job import run
from .job.calls import Request, requests_for
from .job.folding import fold
from .job.futures import JobFuture, run_together
from .job.interrupts import StopRequest
from .job.options import IfChanged, OnError, is_async
from .job.runtime import Runtime
from .storage.paths import absolute, parse_path
from .task.spec import Kind

CLOSE_WAIT_SECONDS = 5.0

Partial = TypeVar("Partial")


class Pool:
    """Runs jobs in worker processes. One pool serves many jobs, from several threads at once.

    `config` is a `Config` or the path of a TOML file; `settings` win over it. No worker starts before
    the first job. `close()`, leaving `with`, or the interpreter's exit ends them all.
    """

    def __init__(self, config: Config | str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._runtime = Runtime(combine(config, settings))
        self._jobs: set[StopRequest] = set()
        self._changed = threading.Condition()
        self._is_closed = False
        self._end_processes = weakref.finalize(self, self._runtime.backend.close)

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
        seed: int | None = None,
        version: str | None = None,
        output: str | os.PathLike[str] | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = 1000,
        retries: int = 0,
        timeout: float | None = None,
        concurrency: int = 64,
        if_changed: IfChanged = "error",
        cache: bool = True,
        desc: str | None = None,
    ) -> Any:
        """Call `fn` on every row, or batch, of `dataset`, and merge what it returns into the row.

        A repeated call returns the stored result, and an unfinished one goes on where it stopped.

        Args:
            fn: Gets the row as a dict, and returns a mapping of new or changed columns. Any callable, an
                `async def`, or a class, which is built once a worker and then called.
            dataset: A `Dataset`, or anything that `load` takes. A dict of datasets gives a dict.
            batched: Give `fn` a mapping of columns. It may then return any number of rows.
            batch_size: Rows a batch. "auto" is 1,000, or fewer where those would pass 32 MB.
            format: What `fn` gets. The default is the dataset's format, which the result keeps.
            input_columns: Pass these as positional arguments instead of the row.
            remove_columns: Drop these after `fn` has seen them, unless it assigns or returns them.
            with_indices: Also pass the row's index, or the batch's indices.
            with_rank: Also pass the worker's slot, from 0 to `workers - 1`.
            fn_kwargs: Keyword arguments of `fn`, or of its constructor.
            schema: Arrow types for some or all output columns.
            seed: Seeds `random`, NumPy and torch anew for each row or batch.
            version: Stands in for `fn`, its captured values and `fn_kwargs` in the job's identity.
            output: The result's folder, or an `s3://` URI. The default is in the cache.
            on_error: On a failed row, "raise" stops, "defer" raises once the rest is done, and "skip"
                leaves the row out and lists it in the result's `failures`.
            max_errors: With "defer" or "skip", raise beyond this many. None is no limit.
            retries: Further tries after `fn` raises or times out.
            timeout: Seconds for one call of `fn`.
            concurrency: Calls in flight across the job, for an `async def`.
            if_changed: Where `output` holds another job: "error", "restart", or "keep" its finished rows.
            cache: False computes everything again.
            desc: The progress bar's label.

        Raises:
            MapError: Rows failed.
            SchemaError: Results cannot share a type, or a value cannot be stored.
            InputError: The input cannot be read, or changed during the job.
            OutputError: The output holds something else, or cannot be written.
        """
        options = {name: value for name, value in locals().items() if name not in ("self", "fn", "dataset")}
        return self._call("map", fn, dataset, options)

    def filter(self, fn: Callable[..., Any], dataset: Any, **options: Any) -> Any:
        """The rows for which `fn` is true. With `batched`, it returns a truth value for each row.

        Takes the options of `map`, except `remove_columns` and `schema`.
        """
        return self._call("filter", fn, dataset, options)

    def flat_map(self, fn: Callable[..., Any], dataset: Any, **options: Any) -> Any:
        """The rows that `fn` returns or yields for each row, streamed to disk, without the input's columns.

        Takes the options of `map`, except `batched`, `batch_size` and `remove_columns`.
        """
        return self._call("flat_map", fn, dataset, options)

    def reduce(
        self,
        fn: Callable[..., Partial],
        combine: Callable[[Partial, Partial], Partial],
        dataset: Any,
        **options: Any,
    ) -> Any:
        """One value: `fn(batch)` gives a partial, and `combine(a, b)` joins two, in row order.

        The bits do not depend on `workers`. Partials are stored as pickles, and combined in the caller.
        Takes the options of `map`, except `batched`, `remove_columns` and `schema`.
        """
        if not callable(combine):
            raise FunctionError(
                f"reduce takes fn, combine and the dataset, but combine is a {type(combine).__name__}."
            )
        partials = self._call("reduce", fn, dataset, options)
        if isinstance(partials, Dataset):
            return fold(partials, combine)
        return {split: fold(one, combine) for split, one in partials.items()}

    def submit(self, fn: Callable[..., Any], dataset: Any, **options: Any) -> Future[Any]:
        """`map`, as a future. `cancel()` stops the job and keeps its finished shards.

        A wrong call raises here, and `fn` is taken as it is now.
        """
        with contextlib.ExitStack() as registration:
            stop = registration.enter_context(self._job())
            requests = requests_for("map", fn, dataset, options, self.config)
            requests[0].function.freeze()
            handed_over = registration.pop_all()

        def work() -> Any:
            with handed_over:
                return self._run(requests, stop)

        return JobFuture(work, stop)

    def resume(self, path: str | os.PathLike[str]) -> Dataset:
        """Finish the job stored at `path`. This runs the stored function: use it only on folders you trust."""
        with self._job() as stop:
            return run.resume(absolute(parse_path(path)), self._runtime, stop)

    def _call(self, kind: Kind, fn: Any, dataset: Any, options: Mapping[str, Any]) -> Any:
        with self._job() as stop:
            return self._run(requests_for(kind, fn, dataset, options, self.config), stop)

    def _run(self, requests: list[Request], stop: StopRequest) -> Any:
        jobs = [functools.partial(run.run, request, self._runtime) for request in requests]
        if requests[0].split is None:
            return jobs[0](stop)
        if self.config.workers:
            requests[0].function.freeze()
            defers = requests[0].execution.on_error == "defer"
            # Two splits at once would each have `concurrency` calls in flight.
            overlap = not is_async(requests[0].function.payload.fn)
            results = run_together(jobs, stop, defers=defers, overlap=overlap)
        else:
            results = [job(stop) for job in jobs]
        return {request.split: result for request, result in zip(requests, results, strict=True)}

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
