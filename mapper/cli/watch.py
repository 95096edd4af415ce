"""`mapper status --watch`: follow a job from another process until it ends."""

import contextlib
import dataclasses
import json
import time

from ..errors import InputError
from ..fs.interface import AnyPath
from ..progress.meter import Meter
from ..results.layout import Layout
from ..results.status import JobStatus, status_of

POLL_SECONDS = 0.5
POLLING_SHARE = 0.2
"""Of the time, the most that goes on reading a long journal."""
PATIENCE_SECONDS = 5.0
"""For a job that is being started at the same moment."""


def follow(path: AnyPath, as_json: bool) -> JobStatus:
    """Returns its last status, having shown the ones before."""
    layout, found = Layout(path), _first_status(path)
    meter, shown = Meter(found.name, not as_json), None
    with contextlib.ExitStack() as stack:
        while _may_be_running(found, layout):
            if not meter.is_started:
                meter.start(found.done + found.failed, found.input_rows, found.size)
                stack.callback(meter.display.clear)
            elif meter.is_due():
                stage = f"{found.failed:,} failed" * bool(found.failed)
                meter.update(found.done + found.failed, found.size, 0, stage, found.input_rows)
            if as_json and found != shown:
                print(json.dumps(dataclasses.asdict(shown := found)), flush=True)
            began_at = time.monotonic()
            found = _first_status(path)
            if _may_be_running(found, layout):
                time.sleep(max(POLL_SECONDS, (time.monotonic() - began_at) / POLLING_SHARE))
    return found


def _may_be_running(found: JobStatus, layout: Layout) -> bool:
    """Where there is no lock, only a job that lived to say so is known to have stopped."""
    is_unknown = found.state == "unfinished" and not layout.fs.can_lock and not layout.stop_report.exists()
    return found.state == "running" or is_unknown


def _first_status(path: AnyPath) -> JobStatus:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline or Layout(path).is_locked():
        with contextlib.suppress(InputError):
            return status_of(path)
        time.sleep(POLL_SECONDS / 5)
    return status_of(path)
