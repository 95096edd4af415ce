import json
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import files_in, numbers, shards_of, slow, wait_until

import mapper
from mapper.cli import main


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MAPPER_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments, code=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == code
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


@pytest.fixture
def failed_job(make_pool, tmp_path):
    def fn(row):
        if row["x"] == 6 and not (tmp_path / "fixed").exists():
            raise ValueError("bad \x1b[2J row")

    with pytest.raises(mapper.MapError) as caught:
        make_pool(workers=1).map(fn, numbers(10))
    return caught.value.path


def test_status_then_resume(command, failed_job, tmp_path):
    status = command("status", failed_job, "--json", code=1)
    assert [status[key] for key in ("state", "done", "failed", "left")] == ["unfinished", 6, 1, 3]
    text = command("status", failed_job, code=1)
    assert (
        "6 done, 1 failed, 3 left" in text,
        r"row 6 (exception): ValueError: bad \x1b[2J row" in text,
    ) == (True, True)
    assert "unfinished" in command("show", failed_job, code=1)
    assert "\x1b" not in command("resume", failed_job, code=1)
    (tmp_path / "fixed").touch()
    assert "10 rows" in command("resume", failed_job)
    assert command("status", failed_job, "--json")["state"] == "finished"


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_only_resume_runs_stored_code(command, failed_job, tmp_path):
    (failed_job / "_mapper/function.pickle").write_bytes(pickle.dumps(Tripwire(tmp_path / "ran")))
    for name in ("status", "show", "verify"):
        command(name, failed_job, code=1)
    command("cache", "list")
    assert not (tmp_path / "ran").exists()
    command("resume", failed_job, code=1)
    assert (tmp_path / "ran").exists()


def test_show(command, pool):
    path = pool.map(lambda row: {"v": np.ones(2), "n": float("nan")}, numbers(9)).path
    assert "9 rows, 3 columns" in command("show", path)
    shown = command("show", path, "--json")
    assert (shown["rows"], shown["schema"]["v"], shown["first_rows"][1]) == (
        9,
        "array<float64, ?>",
        {"x": 1, "v": [1, 1], "n": "nan"},
    )


@pytest.mark.parametrize("stride", [17, slow(3)])
def test_verify_finds_any_changed_byte(command, pool, stride):
    folder = pool.map(lambda row: None, numbers(1)).path
    assert command("verify", folder, "--json")["ok"]
    for path in (*shards_of(folder), folder / "_manifest.json"):
        original = path.read_bytes()
        for index in range(0, len(original), stride):
            path.write_bytes(original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :])
            command("verify", folder, code=1)
        path.write_bytes(original)
    command("verify", folder)


def test_cache_clean_spares_what_is_unfinished_running_or_not_ours(
    command, failed_job, pool, scripts, tmp_path
):
    cache = tmp_path / "cache"
    finished = pool.map(lambda row: None, numbers(1000)).path
    [size] = [
        one["size"] for one in command("cache", "list", "--json")["entries"] if one["path"] == str(finished)
    ]
    assert size > sum(path.stat().st_size for path in finished.iterdir()) > 8000
    scripts.python(
        "-c", "import mapper, os; mapper.Pool(workers=0).map(lambda row: os._exit(9), {'x': [1]})", code=9
    )
    (cache / "results/mine.txt").write_text("mine")

    def wait(row):
        (tmp_path / "started").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(pool.map, wait, numbers(1))
        try:
            wait_until((tmp_path / "started").exists)
            states = sorted(entry["state"] for entry in command("cache", "list", "--json")["entries"])
            assert states == ["finished", "running", "unfinished", "unfinished"]
            assert f"({size:,} bytes) in 1 item" in command("cache", "clean")
            assert (finished.exists(), failed_job.exists()) == (False, True)
            report = command("cache", "clean", "--all", "--json")
            assert (report["removed"], [entry["state"] for entry in report["spared"]]) == (2, ["running"])
        finally:
            (tmp_path / "go").touch()
    assert len(running.result()) == 1
    command("cache", "clean", "--all")
    assert [path.name for path in cache.rglob("*")] == ["results", "mine.txt"]


@pytest.mark.parametrize("output", [None, "out"])
def test_cache_clean_leaves_what_a_spared_job_needs(command, make_pool, calls, tmp_path, output):
    pool = make_pool(workers=0, shard_size=10)
    (tmp_path / "in.csv").write_text("x\n" + "\n".join(map(str, range(100))))

    def last_step(lookup):
        def fn(row):
            if row["x"] == 20 and not (tmp_path / "cleaned").exists():
                os.mkdir(tmp_path / "cleaned")
                subprocess.run([*clean, "--all"], check=True, capture_output=True)
            assert row["x"] != 90 or (tmp_path / "fixed").exists()
            calls.add(row["x"])
            return {"z": lookup[0]["k"]}

        return fn

    def pipeline():
        first = pool.map(lambda row: {"y": calls.add(-1)}, tmp_path / "in.csv")
        second = pool.filter(lambda row: not calls.add(-2), first)
        lookup = pool.map(lambda row: {"k": calls.add(-3) or 5}, numbers(1))
        return pool.map(last_step(lookup), second.select(range(100)), output=output and tmp_path / output)

    clean = [sys.executable, "-m", "mapper", "cache", "clean", "--cache-dir", str(tmp_path / "cache")]
    unrelated = pool.map(lambda row: None, numbers(2)).path
    with pytest.raises(mapper.MapError, match="at row 90"):
        pipeline()
    assert "another job needs it" in command("cache", "clean")
    calls.take()
    (tmp_path / "fixed").touch()
    assert (pipeline()["z"], calls.take(), unrelated.exists()) == ([5] * 100, list(range(90, 100)), False)
    assert command("cache", "clean", "--json")["spared"] == []


def test_exit_codes(command, scripts, tmp_path):
    for name in ("status", "show", "verify", "resume"):
        assert "nowhere" in command(name, tmp_path / "nowhere", code=1)
    for arguments in ([], ["status"], ["cache", "purge"]):
        assert "usage" in scripts.python("-m", "mapper", *arguments, code=2).stderr


def test_history(command, pool, tmp_path):
    limit = "\x1b[31m"
    cached = pool.filter(lambda row: row["x"] != limit, pool.map(lambda row: {"y": 1}, numbers(3)))
    text = command("history", cached.path)
    assert ("2. <lambda>: " in text, "3 rows run, 0 reused" in text, "\x1b" in text) == (True, True, False)
    assert "where limit = '\\x1b[31m'" in text
    steps = command("history", cached.save(tmp_path / "out").path, "--json")
    assert [(one["function"], one["rows_run"], one["source"]) for one in steps] == [("<lambda>", 3, None)] * 2


def bytes_in(folder):
    return sum(files_in(folder).values())


def test_cache_list_and_clean_count_shared_files_once_and_go_by_last_use(command, make_pool, tmp_path):
    pool, cache, megabyte = make_pool(workers=0), tmp_path / "cache", 1_000_000

    def first():
        return pool.map(lambda row: {"a": bytes(megabyte)}, {"blob": [bytes(megabyte)]}, desc="first")

    def entries():
        return sorted(command("cache", "list", "--json")["entries"], key=lambda entry: entry["last_used"])

    def cleaned(*flags):
        before, report = bytes_in(cache), command("cache", "clean", "--json", *flags)
        expected = 0 if "--dry-run" in flags else report["freed_bytes"]
        assert before - bytes_in(cache) == pytest.approx(expected, abs=2000)
        return report["removed"], round(report["freed_bytes"] / megabyte)

    pool.map(lambda row: {"b": bytes(4 * megabyte)}, first())
    pool.map(lambda row: {"c": bytes(8 * megabyte)}, numbers(1))
    for days, entry in zip((30, 20, 10), entries(), strict=True):
        os.utime(entry["path"], (time.time() - days * 86_400,) * 2)
    sizes = [(round(one["size"] / megabyte), round(one["shared"] / megabyte)) for one in entries()]
    assert (sizes, round(command("cache", "list", "--json")["size"] / megabyte)) == (
        [(0, 2), (4, 2), (8, 0)],
        14,
    )
    assert cleaned("--older-than", "15d", "--dry-run") == (2, 6)
    assert "Would free 14 MB" in command("cache", "clean", "--dry-run")
    first()
    assert cleaned("--older-than", "3w") == cleaned("--keep-under", "15MB") == (0, 0)
    assert cleaned("--keep-under", "11MB") == (1, 4)
    assert cleaned("--older-than", "7d") == (1, 8)
    assert cleaned("--keep-under", "0") == (1, 2)


@pytest.mark.parametrize("flags", [["--older-than", "7"], ["--older-than", "soon"], ["--keep-under", "100"]])
def test_a_limit_without_its_unit_is_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["cache", "clean", *flags])
    assert "such as" in capsys.readouterr().err
