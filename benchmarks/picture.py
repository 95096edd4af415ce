"""Draw the README's picture: a real job's terminal, caught halfway."""

import argparse
import contextlib
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

from .engines.common import write_arrow_file
from .workloads import WORKLOADS

COLUMNS = 112
CAUGHT_AT_PERCENT = 60
SETUP = "import mapper; from benchmarks.functions import count_words, decode; pool = mapper.Pool()"
CALLS = (
    'counted = pool.map(count_words, mapper.load("rows/input.arrow"), output="counted")',
    'decoded = pool.map(decode, mapper.load("audio/input.arrow"), output="decoded")',
)
# rich's own template fetches a web font.
SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font: {char_height}px ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def terminal_output(folder):
    """All that the calls write to a terminal."""
    ours, theirs = pty.openpty()
    rich_sees = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "COLUMNS": str(COLUMNS)}
    environment = {**os.environ, **rich_sees}
    environment.pop("NO_COLOR", None)
    program = "\n".join(
        [f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})", SETUP, *CALLS]
    )
    written = bytearray()
    with subprocess.Popen([sys.executable, "-c", program], cwd=folder, env=environment, stderr=theirs) as job:
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 65536):
                written += chunk
    os.close(ours)
    if job.returncode:
        raise SystemExit(written.decode(errors="replace"))
    return written.decode()


def bars(output):
    """The first job's last bar, and the second job's once it has come far enough."""
    frames = [Text.from_ansi(line) for line in re.split(r"[\r\n]+", output)]
    frames = [(int(found[1]), frame) for frame in frames if (found := re.search(r"(\d+)% ", frame.plain))]
    done = next(index for index, (percent, _) in enumerate(frames) if percent == 100)
    running = next(frame for percent, frame in frames[done + 1 :] if percent >= CAUGHT_AT_PERCENT)
    return frames[done][1], running


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", type=Path, default="docs/images/progress.svg")
    path = parser.parse_args().path

    with tempfile.TemporaryDirectory() as folder:
        for workload in (WORKLOADS["rows"], WORKLOADS["audio"]):
            inputs = Path(folder, workload.name)
            inputs.mkdir()
            write_arrow_file(workload, workload.rows, inputs)
        caught = bars(terminal_output(folder))
    console = Console(record=True, width=COLUMNS, highlight=False)
    for call, bar in zip(CALLS, caught, strict=True):
        console.print(Text.assemble((">>> ", "dim"), call))
        console.print(bar)
    path.parent.mkdir(parents=True, exist_ok=True)
    console.save_svg(str(path), title="", code_format=SVG, unique_id="job")


if __name__ == "__main__":
    main()
