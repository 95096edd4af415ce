"""The two ways into a job: a call, and the resuming of what a folder holds."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ..dataset.dataset import Dataset
from ..dataset.loading import open_result
from ..errors import CorruptDataError, InputError, OutputError, warn
from ..progress.displays import choose_display
from ..progress.meter import Meter
from ..sources.restore import restore
from ..sources.results import is_result
from ..sources.source import Source
from ..storage.paths import AnyPath, real_name
from ..store import journal
from ..store.bucket_folder import BucketFolder
from ..store.disk_folder import DiskFolder
from ..store.documents import Manifest, StoredJob, read_document
from ..store.files import writing_to
from ..store.folder import Folder, check_is_ours
from ..store.health import find_damage
from ..store.layout import Layout
from ..store.lock import clear_stale, exclusive
from ..text import count_text, printable
from ..workers.shipping.pack import Shipment
from .cache import folder_for, relatives_of
from .calls import Request
from .function import PYTHON
from .interrupts import StopRequest
from .options import Execution, checked
from .runtime import Code, Runtime
from .takeover import AnotherJob, finished_result, resumable, stored_answer, take_over
from .work import Work


def run(request: Request, runtime: Runtime, stop: StopRequest) -> Dataset:
    job, execution, cache_dir = request.job, request.execution, runtime.config.cache_dir
    label = (execution.desc or job.name) + (f" ({request.split})" if request.split else "")
    meter = Meter(label, choose_display(runtime.config.progress))
    while True:
        layout = Layout(request.output or folder_for(job, cache_dir))
        try:
            with writing_to(layout.root):
                return _deliver(layout, _run_in(layout, request, runtime, meter, stop), execution, runtime)
        except AnotherJob:
            # In the cache, another process took the folder first, and the next choice will differ.
            if request.output is not None or folder_for(job, cache_dir) == layout.root:
                raise


def _run_in(layout: Layout, request: Request, runtime: Runtime, meter: Meter, stop: StopRequest) -> Manifest:
    execution = request.execution
    _check_not_input(layout.root, request.source)
    if request.output and request.split:
        _check_not_input(request.output.parent, request.source)
    if manifest := _reuse(layout, request, meter):
        clear_stale(layout)
        return manifest
    check_is_ours(layout)
    shipment = request.function.shipment()
    with _locked(layout, runtime, meter, stop) as folder:
        if manifest := _reuse(layout, request, meter):
            return manifest
        relatives = [layout] if request.output else relatives_of(request.job, runtime.config.cache_dir)
        stored, records = take_over(
            folder, _describe(request, shipment), execution, relatives, request.split is not None
        )
        if shipment is not None:
            folder.store_function(shipment.chunks)
        code = Code(stored, shipment.classes if shipment else (), request.function.payload)
        del shipment  # It may be a model's worth of bytes.
        source = request.source.on_disk(layout.inputs)
        return Work(source, code, execution, folder, runtime, meter, stop).finish(records)


def resume(root: AnyPath, runtime: Runtime, stop: StopRequest) -> Dataset:
    layout = Layout(root)
    with writing_to(root):
        if not is_result(root):
            raise InputError(f"{root} holds no job. Give the `output` of one, or the `path` of its MapError.")
        if layout.job.exists() or layout.publication.exists():
            with _locked(
                layout, runtime, Meter("resume", choose_display(runtime.config.progress)), stop
            ) as folder:
                if stored := read_document(StoredJob, layout.job):
                    return _go_on(folder, stored, runtime, stop)
        manifest = finished_result(layout)
        if manifest is None or find_damage(layout, manifest.segments, layout.manifest):
            problem = "no job has begun" if manifest is None else "the result is damaged"
            raise CorruptDataError(
                f"in {root} {problem}, and no function is stored. Run the original call again."
            )
    return open_result(root, manifest, runtime.config)


def _go_on(folder: Folder, stored: StoredJob, runtime: Runtime, stop: StopRequest) -> Dataset:
    layout, execution = folder.layout, checked(Execution, stored.settings)
    if not (layout.function.exists() if layout.is_remote else os.access(str(layout.function), os.R_OK)):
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
    meter = Meter(execution.desc or stored.job.name, choose_display(runtime.config.progress))
    return _deliver(
        layout,
        Work(source, Code(stored), execution, folder, runtime, meter, stop).finish(records),
        execution,
        runtime,
    )


def _reuse(layout: Layout, request: Request, meter: Meter) -> Manifest | None:
    if manifest := stored_answer(layout, request.job, request.execution):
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
        folder = BucketFolder(layout) if layout.is_remote else DiskFolder(layout, runtime.config.durable)
        folder.finish_publishing()
        yield folder


def _check_not_input(root: AnyPath, source: Source) -> None:
    folders = {os.path.dirname(path) for path in source.paths()}
    if real_name(root) in map(real_name, folders):
        raise OutputError(
            f"{root} holds the job's own input, which is never written to. Choose another output."
        )


def _describe(request: Request, shipment: Shipment | None) -> StoredJob:
    format = request.job.fingerprint.options.get("format")
    return StoredJob(
        job=request.job,
        settings=request.execution.model_dump(exclude={"cache", "if_changed"}, exclude_defaults=True),
        python=PYTHON,
        working_folder=os.getcwd(),
        import_path=tuple(map(os.path.abspath, sys.path)),
        modules=(
            *[str(format)] * (format in ("torch", "pandas")),
            *(shipment.installed_modules if shipment else ()),
        ),
        users_packages=shipment.users_packages if shipment else (),
    )


def _deliver(layout: Layout, manifest: Manifest, execution: Execution, runtime: Runtime) -> Dataset:
    if failures := manifest.failures:
        warn(
            f"{count_text(len(failures), 'row')} failed and {'was' if len(failures) == 1 else 'were'} left out; "
            f"see the result's .failures. The first is row {failures[0].row}: {printable(failures[0].message)}"
        )
    return open_result(layout.root, manifest, runtime.config, execution.result_format)
