"""The two ways into a job: a call, and the resuming of what a folder holds."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..dataset.dataset import Dataset
from ..dataset.loading import open_result
from ..errors import CorruptDataError, FunctionError, InputError, OptionError, OutputError, warn
from ..progress.displays import choose_display
from ..progress.meter import Meter
from ..sources.restore import restore
from ..sources.results import is_result
from ..sources.source import Source
from ..store import journal
from ..store.documents import Job, Manifest, StoredJob, read_document
from ..store.files import writing_to
from ..store.folder import Folder, check_is_ours
from ..store.health import find_damage
from ..store.layout import Layout
from ..store.lock import clear_stale, exclusive
from ..task.spec import Payload
from ..text import count_text, printable
from ..workers.shipping.digest import Unhashable, digest
from ..workers.shipping.pack import Shipment, pack
from ..workers.supervisor import WorkerSpec
from .cache import folder_for
from .fingerprint import PYTHON, identify, named_values, why_unhashable
from .interrupts import StopRequest
from .options import Computation, Execution, checked
from .runtime import Code, Runtime
from .takeover import AnotherJob, finished_result, resumable, stored_answer, take_over
from .work import TASK_MODULES, Work

_SLOW_IMPORTS = ("pandas", "pyarrow.compute", "pyarrow.parquet", "numpy.random", "PIL.Image")


@dataclass(frozen=True)
class Request:
    payload: Payload
    source: Source
    computation: Computation
    declared: bytes
    execution: Execution
    output: Path | None


def run(request: Request, runtime: Runtime, stop: StopRequest) -> Dataset:
    execution = request.execution
    if execution.timeout is not None and not runtime.config.workers:
        raise OptionError("timeout needs a worker process to kill, so it cannot be used with workers=0.")
    if execution.if_changed == "keep" and request.output is None:
        raise OptionError("if_changed='keep' needs the job whose rows to keep: pass output=error.path.")
    request.source.check()
    job = identify(request.payload, request.source, request.computation, request.declared)
    meter = Meter(execution.desc or job.name, choose_display(runtime.config.progress))
    while True:
        layout = Layout(request.output or folder_for(job, runtime.config.cache_dir))
        try:
            with writing_to(layout.root):
                return _deliver(layout, _run_in(layout, job, request, runtime, meter, stop), execution)
        except AnotherJob:
            # In the cache, another process took the folder first, and the next choice will differ.
            if request.output is not None or folder_for(job, runtime.config.cache_dir) == layout.root:
                raise


def _run_in(
    layout: Layout, job: Job, request: Request, runtime: Runtime, meter: Meter, stop: StopRequest
) -> Manifest:
    execution = request.execution
    _check_not_input(layout.root, request.source)
    if manifest := _reuse(layout, job, execution, meter):
        clear_stale(layout)
        return manifest
    check_is_ours(layout)
    shipment = _ship(request.payload, job, is_needed=bool(runtime.config.workers))
    with _locked(layout, runtime, meter, stop) as folder:
        if manifest := _reuse(layout, job, execution, meter):
            return manifest
        stored, records = take_over(folder, _describe(job, request, shipment), execution)
        if shipment is not None:
            folder.store_function(shipment.chunks)
        spec = _worker_spec(layout, stored, execution, runtime, shipment.classes if shipment else ())
        del shipment  # It may be a model's worth of bytes.
        code = Code(spec, request.payload, runs_inline=not runtime.config.workers)
        source = request.source.on_disk(layout.inputs)
        return Work(stored.job, source, code, execution, folder, runtime, meter, stop).finish(records)


def resume(root: Path, runtime: Runtime, stop: StopRequest) -> Dataset:
    layout = Layout(root)
    if not is_result(root):
        raise InputError(f"{root} holds no job. Give the `output` of one, or the `path` of its MapError.")
    display = choose_display(runtime.config.progress)
    with writing_to(root):
        if layout.job.exists() or layout.publication.exists():
            with _locked(layout, runtime, Meter("resume", display), stop) as folder:
                if stored := read_document(StoredJob, layout.job):
                    execution = checked(Execution, stored.settings)
                    meter = Meter(execution.desc or stored.job.name, display)
                    return _deliver(
                        layout, _go_on(folder, stored, execution, runtime, meter, stop), execution
                    )
        manifest = finished_result(layout)
        if manifest is None or find_damage(layout, manifest.segments, layout.manifest):
            problem = "no job has begun" if manifest is None else "the result is damaged"
            raise CorruptDataError(
                f"in {root} {problem}, and no function is stored. Run the original call again."
            )
    return open_result(root, manifest)


def _go_on(
    folder: Folder, stored: StoredJob, execution: Execution, runtime: Runtime, meter: Meter, stop: StopRequest
) -> Manifest:
    layout = folder.layout
    if not os.access(layout.function, os.R_OK):
        raise CorruptDataError(
            f"the function of the job in {layout.root} was not stored, or is another user's. "
            "Run the original call again."
        )
    if stored.python != PYTHON:
        raise CorruptDataError(
            f"the job in {layout.root} needs {stored.python}, and this is {PYTHON}. Resume it with that."
        )
    source = restore(stored.job.input.source, layout.inputs, runtime.config)
    records = resumable(folder, journal.read(layout.journal), execution)
    # Always in a worker: stored code would overwrite the caller's own modules.
    code = Code(_worker_spec(layout, stored, execution, runtime, (), is_resumed=True))
    return Work(stored.job, source, code, execution, folder, runtime, meter, stop).finish(records)


def _reuse(layout: Layout, job: Job, execution: Execution, meter: Meter) -> Manifest | None:
    if manifest := stored_answer(layout, job, execution):
        meter.say(f"already computed; using the cached {count_text(manifest.rows, 'row')} in {layout.root}")
    return manifest


@contextlib.contextmanager
def _locked(layout: Layout, runtime: Runtime, meter: Meter, stop: StopRequest) -> Iterator[Folder]:
    notices = [f"waiting for another job that is writing to {layout.root}"]

    def while_waiting() -> None:
        stop.raise_if_set()
        while notices:
            meter.say(notices.pop())

    with exclusive(layout, while_waiting):
        folder = Folder(layout, runtime.config.durable)
        folder.finish_publishing()
        yield folder


def _check_not_input(root: Path, source: Source) -> None:
    folders = {os.path.dirname(path) for path in source.paths()}
    if os.path.realpath(root) in map(os.path.realpath, folders):
        raise OutputError(
            f"{root} holds the job's own input, which is never written to. Choose another output."
        )


def _ship(payload: Payload, job: Job, *, is_needed: bool) -> Shipment | None:
    shipment = None
    try:
        shipment = pack(tuple(payload))
    except Exception as error:
        if is_needed:
            raise FunctionError(
                f"{job.name} cannot be sent to a worker: {_culprit(payload) or error}. Create that object inside "
                "the function (functools.cache keeps it for the worker's life), or use workers=0."
            ) from error
    if reason := why_unhashable(job):
        warn(
            f"{job.name} cannot be fingerprinted ({reason}), so this job will not be found again to resume "
            "or reuse. Pass version='1' to stand in for the function."
        )
    if shipment and shipment.copies_generator and is_needed:
        warn(
            f"{job.name} captures a random generator. Every worker starts from the same copy of it, and draws "
            "the same numbers. Create it inside the function, or use the global one."
        )
    return shipment


def _culprit(payload: Payload) -> str | None:
    try:
        digest(named_values(payload))
    except Unhashable as error:
        return str(error)
    return None


def _describe(job: Job, request: Request, shipment: Shipment | None) -> StoredJob:
    format_modules = {"torch": ("torch",), "pandas": ("pandas",)}.get(request.computation.format, ())
    return StoredJob(
        job=job,
        settings=request.execution.model_dump(exclude={"cache", "if_changed"}, exclude_defaults=True),
        python=PYTHON,
        working_folder=os.getcwd(),
        import_path=tuple(map(os.path.abspath, sys.path)),
        modules=(*format_modules, *(shipment.installed_modules if shipment else ())),
    )


def _worker_spec(
    layout: Layout,
    stored: StoredJob,
    execution: Execution,
    runtime: Runtime,
    classes: tuple[type, ...],
    is_resumed: bool = False,
) -> WorkerSpec:
    limit = runtime.config.memory_limit
    return WorkerSpec(
        start_method=runtime.config.start_method,
        preload=(*TASK_MODULES, *stored.modules),
        preload_once_used=_SLOW_IMPORTS,
        payload_path=str(layout.function),
        shipped_classes=classes,
        import_path=stored.import_path if is_resumed else (),
        working_folder=stored.working_folder,
        memory_limit_bytes=None if limit == "auto" else int(limit),
        timeout_seconds=execution.timeout,
    )


def _deliver(layout: Layout, manifest: Manifest, execution: Execution) -> Dataset:
    if failures := manifest.failures:
        warn(
            f"{count_text(len(failures), 'row')} failed and were left out; see the result's .failures. "
            f"The first is row {failures[0].row}: {printable(failures[0].message)}"
        )
    return open_result(layout.root, manifest, execution.result_format)
