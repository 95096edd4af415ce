"""Run one engine once, for its time or for the peak memory of its whole process tree."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .once import FINISHED_MARK

SAMPLE_SECONDS = 0.02


def tree_bytes(pid):
    """`Pss_Anon + Pss_Shmem`: shared pages count once, and mapped files not at all."""
    total = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(OSError):
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
                total += sum(
                    int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem"))
                )
    return total * 1024


def measure(engine, workload, inputs, *, sample_memory=False):
    scratch = Path(tempfile.mkdtemp(dir=inputs.parent))
    (scratch / "output").mkdir()
    command = [sys.executable, "-m", f"{__package__}.once", engine, workload, inputs, scratch / "output"]
    with (scratch / "log").open("w+") as log:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        peak = 0
        while sample_memory and process.poll() is None:
            sample = tree_bytes(process.pid)
            if (scratch / FINISHED_MARK).exists():
                break
            peak = max(peak, sample)
            time.sleep(SAMPLE_SECONDS)
        printed = process.communicate()[0]
        log.seek(0)
        if process.returncode:
            raise SystemExit(f"{engine} failed on {workload}:\n{log.read()[-3000:]}")
    shutil.rmtree(scratch)
    return {**json.loads(printed.splitlines()[-1]), "peak_mb": peak / 1e6}
