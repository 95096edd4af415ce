"""The steps that made a source's rows, as the results among its sources have recorded them."""

from typing import Any

from ..fs.paths import parse_path
from ..results.definitions import Definition, read_definitions
from ..results.documents import Manifest, PastJob, read_document
from ..results.layout import Layout
from .restore import results_in


def _layouts(description: dict[str, Any]) -> dict[str, Layout]:
    results = results_in(description, under=("of", "chosen_by"))
    return {one["id"]: Layout(parse_path(one["path"])) for one in results}


def steps_of(description: dict[str, Any]) -> list[PastJob]:
    """Oldest first. A result that has been replaced or deleted can no longer tell its own."""
    steps: dict[str, PastJob] = {}
    for result_id, layout in _layouts(description).items():
        manifest = read_document(Manifest, layout.manifest)
        if manifest and manifest.id == result_id:
            steps |= {step.id: step for step in _recorded(manifest, layout)}
    # A step comes after its input, even if that was computed again later.
    is_one_line = len(_layouts(description)) == 1
    return list(steps.values()) if is_one_line else sorted(steps.values(), key=lambda step: step.started_ns)


def _recorded(manifest: Manifest, layout: Layout) -> tuple[PastJob, ...]:
    if manifest.history is not None:
        return manifest.history
    # An earlier release kept no history.
    job, written = manifest.job, sum(segment.size for segment in manifest.segments)
    started_ns = job.basis.started_ns or layout.manifest.stat().st_mtime_ns
    return (
        PastJob(
            id=manifest.id,
            function=job.name,
            started_ns=started_ns,
            seconds=None,
            rows_run=job.input.rows,
            rows_reused=0,
            bytes_written=written,
        ),
    )


def definitions_of(description: dict[str, Any]) -> dict[str, Definition]:
    return {
        step: one
        for layout in _layouts(description).values()
        for step, one in read_definitions(layout).items()
    }
