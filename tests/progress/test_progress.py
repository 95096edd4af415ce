import os
import pty
import re
import time

import pytest
from helpers import numbers

import mapper

SLOW_JOB = """
    import os, time, mapper
    def fn(row):
        time.sleep({seconds})
        if row["x"] == 5:
            print("hello from a worker")
    with mapper.Pool(workers=1) as pool:
        pool.map(fn, {{"x": range(50)}}, output="out", desc="[red]my\\x1b[2Jjob")
"""


def test_a_log_gets_plain_lines_and_100_percent_only_once_the_result_is_whole(scripts, tmp_path):
    process = scripts.start(scripts.write("job.py", SLOW_JOB.format(seconds=0.1)))
    lines = [(line, (tmp_path / "out/_manifest.json").exists()) for line in process.stderr]
    assert process.wait() == 0
    percents = [int(re.search(r"job: (\d+)% ", line)[1]) for line, _ in lines]
    assert percents == sorted(percents)
    assert (len(set(percents)) >= 4, percents.count(100), lines[-1][1]) == (True, 1, True)
    assert not re.search("[\x1b\r]", "".join(line for line, _ in lines))
    assert re.search(r"\d+/50 rows, [\d.]+ rows/s, [\d.]+ k?B, [\d.]+s left, workers \d+ MB", lines[2][0])


def test_a_terminal_gets_a_bar_and_stdout_stays_stdout(scripts):
    ours, theirs = pty.openpty()
    process = scripts.start(
        scripts.write("job.py", SLOW_JOB.format(seconds=0.02)),
        stderr=theirs,
        env={"TERM": "xterm", "COLUMNS": "120"},
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
        while True:
            screen += terminal.read(4096)
    assert process.communicate()[0] == "hello from a worker\n"
    text = screen.decode()
    assert ("━" in text, r"[red]my\x1b[2Jjob" in text, "\x1b[2J" in text, text.count("100%")) == (
        True,
        True,
        False,
        1,
    )


def test_calls_in_flight_and_the_time_spent_waiting_are_shown(make_pool, capsys, monkeypatch):
    monkeypatch.setattr("mapper.progress.displays.MIN_LINE_SECONDS", 0.05)
    make_pool(progress=True).map(lambda row: time.sleep(0.3), numbers(12), threads=4, rate_limit="10/s")
    *lines, last = capsys.readouterr().err.splitlines()
    assert any(re.search(r", [2-4] in flight, waited \d\.\ds", line) for line in lines)
    assert re.search(r"done in [\d.]+s, waited \d\.\ds$", last)


def test_a_failed_job_never_shows_100_percent(make_pool, capsys):
    with pytest.raises(mapper.SchemaError):
        make_pool(progress=True, shard_size=1).map(lambda row: {"v": row["x"] or "a"}, numbers(2))
    assert re.fullmatch(r"<lambda>: 99% 2/2 rows.*stopped", capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize("progress", [True, False])
def test_a_repeated_job_says_so_unless_told_to_be_silent(make_pool, capsys, progress):
    for _ in range(2):
        make_pool(progress=progress).map(lambda row: None, numbers(2))
    printed = capsys.readouterr()
    assert (printed.out, bool(printed.err), "already computed" in printed.err) == ("", progress, progress)
