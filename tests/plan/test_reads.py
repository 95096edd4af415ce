"""Stored rows are used while the files and variables that they depend on are the same, and only then."""

import functools
import json
import logging
import os
import shutil
import sqlite3
import subprocess
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import numbers, replace_unseen, wait_until

import mapper
from mapper.fs.marks import WHOLE_BYTES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


@pytest.fixture
def inline(make_pool):
    return make_pool(workers=0, durable=False, shard_size=10)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def unnamed(name):
    """Reads a file whose name is in no captured value or literal, so that only the open can show it."""
    backwards = name[::-1]
    return lambda: Path(backwards[::-1]).read_text()


def test_a_constructor_setup_and_a_lazy_load_count_for_every_row_of_their_worker(make_pool, calls):
    weights, options, lazy = unnamed("weights"), unnamed("options"), functools.cache(unnamed("lazy"))

    class Model:
        def __init__(self):
            time.sleep(0.2)  # So that the worker is kept for all the shards.
            self.weights = weights()

        def __call__(self, row):
            calls.add(row["x"])
            return {"y": " ".join((self.weights, os.environ["OPTIONS"], lazy())), "pid": os.getpid()}

    def run():
        result = pool.map(Model, numbers(3), setup=lambda: os.environ.update(OPTIONS=options()))
        return set(result["y"]), len(calls.take())

    pool, texts = make_pool(workers=1, shard_size=1), dict.fromkeys(["weights", "options", "lazy"], "old")
    for name, text in texts.items():
        write(name, text)
    assert (run(), run()) == (({"old old old"}, 3), ({"old old old"}, 0))
    for name in texts:
        write(name, texts.update({name: "newer"}) or "newer")
        assert run() == ({" ".join(texts.values())}, 3)


@pytest.fixture
def half_done(calls, tmp_path):
    prompt = unnamed("prompt.txt")

    def fn(row):
        text = prompt()
        assert row["x"] != 50 or not os.path.exists(tmp_path / "broken")
        calls.add(row["x"])
        return {"y": text}

    def stop(pool, **options):
        write("prompt.txt", "old")
        (tmp_path / "broken").touch()
        with pytest.raises(mapper.MapError) as caught:
            pool.map(fn, numbers(100), **options)
        (tmp_path / "broken").unlink()
        write("prompt.txt", "new")
        calls.take()
        return fn, caught.value.path

    return stop


@pytest.mark.any_backend
def test_an_edit_between_a_failure_and_the_same_call_mixes_no_rows(make_pool, half_done, capsys):
    pool = make_pool(workers=1, progress=True)
    fn, _ = half_done(pool)
    assert pool.map(fn, numbers(100))["y"] == ["new"] * 100
    assert "fn: none of the stored rows can be used: prompt.txt has changed\n" in capsys.readouterr().err


def test_an_output_follows_if_changed(inline, half_done, calls):
    fn, _ = half_done(inline, output="out")
    for attempt in (lambda: inline.map(fn, numbers(100), output="out"), lambda: inline.resume("out")):
        with pytest.raises(mapper.OutputError, match=r"prompt\.txt has changed.*if_changed"):
            attempt()
    assert inline.map(fn, numbers(100), output="out", if_changed="keep")["y"] == ["old"] * 50 + ["new"] * 50
    assert (len(calls.take()), len(inline.map(fn, numbers(100), output="out")), calls.take()) == (50, 100, [])
    write("prompt.txt", "third")
    with pytest.raises(mapper.OutputError, match=r"holds another job: prompt\.txt has changed"):
        inline.map(fn, numbers(100), output="out")
    assert inline.map(fn, numbers(100), output="out", if_changed="restart")["y"] == ["third"] * 100


def test_a_resume_in_the_cache_runs_stale_rows_again(inline, half_done, monkeypatch, tmp_path):
    _, path = half_done(inline)
    monkeypatch.chdir(tmp_path)
    assert inline.resume(path)["y"] == ["new"] * 100


@pytest.mark.parametrize("locate", [str, os.path.abspath])
def test_two_projects_each_keep_their_own_result(inline, calls, monkeypatch, tmp_path, locate):
    def fn(row):
        calls.add(0)
        return {"y": Path(locate("txt.tpmorp"[::-1])).read_text()}

    for name in "ab":
        write(tmp_path / name / "prompt.txt", name)
    for name in "abab":
        monkeypatch.chdir(tmp_path / name)
        assert inline.map(fn, numbers(1))["y"] == [name]
    assert len(calls.seen()) == 2


def test_with_a_file_a_row_only_that_files_shard_runs_again(make_pool, calls):
    def fn(row):
        calls.add(row["x"])
        return {"y": int(Path(f"files/{row['x']}").read_text())}

    pool = make_pool(workers=0, shard_size=50)
    for x in range(200):
        write(f"files/{x}", str(x))
    write("files/120", "corrupt")
    with pytest.raises(mapper.MapError):
        pool.map(fn, numbers(200), output="out")
    calls.take()
    write("files/120", "120")  # No finished row read it.
    first = pool.map(fn, numbers(200), output="out")
    assert (first["y"], calls.take()) == (list(range(200)), list(range(120, 200)))
    assert len(list(Path("out/_reads").iterdir())) >= 3

    pool.map(fn, numbers(200))
    calls.take()
    write("files/60", "-1")
    for options in ({}, {"output": "out", "if_changed": "restart", "reuse": False}):
        assert (pool.map(fn, numbers(200), **options)["y"][60], calls.take()) == (-1, list(range(50, 100)))
        assert (len(pool.map(fn, numbers(200), **options)), calls.take()) == (200, [])
    named = {
        name
        for one in json.loads(Path("out/_manifest.json").read_text())["segments"]
        for name in one["reads"]
    }
    assert {path.name for path in Path("out/_reads").iterdir()} <= named

    shutil.rmtree("out/_reads")
    assert len(mapper.load("out")) == 200
    with pytest.raises(mapper.OutputError, match="the record of the files that it read"):
        pool.map(fn, numbers(200), output="out")


def select(_):
    with sqlite3.connect("bd.pukool"[::-1]) as database:
        return database.execute("select v from t").fetchone()[0]


def write_database(text):
    with sqlite3.connect("lookup.db") as database:
        database.executescript(f"drop table if exists t; create table t as select '{text}' as v")


def write_table(text, path="tables/lookup.parquet"):
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({"v": [text]}), path)


def read_table(path):
    return pq.read_table(path)["v"][0].as_py()


def read_model(folder):
    json.loads(Path(folder, "config.json").read_text())
    with pa.OSFile(os.path.join(folder, "srosnetefas.ledom"[::-1])) as file:
        return file.read().decode()


def write_model(text):
    write("model/config.json", "{}")
    write("model/model.safetensors", text)


def optional(_):
    try:
        return Path("edirrevo"[::-1]).read_text()
    except FileNotFoundError:
        return "old"


def in_thread(_):
    found = []
    (thread := threading.Thread(target=lambda: found.append(unnamed("notes")()))).start()
    thread.join()
    return found[0]


def in_plain_thread(name):
    with ThreadPoolExecutor(1) as threads:
        return threads.submit(Path(name[::-1]).read_text).result()


TABLES = Path("tables")
WAYS = {
    "literal": (lambda _: read_table("tables/lookup.parquet"), None, write_table),
    "argument": (read_table, Path("tables/lookup.parquet"), write_table),
    "joined": (lambda _: read_table(TABLES / "lookup.parquet"), None, write_table),
    "dataset": (lambda name: mapper.load(name[::-1])[0]["v"], "selbat", write_table),
    "numpy": (lambda name: str(np.load(name[::-1])), "ypn.a", lambda text: np.save("a.npy", text)),
    "model": (lambda name: read_model(name[::-1]), "ledom", write_model),
    "sqlite": (select, None, write_database),
    "program": (
        lambda name: subprocess.check_output(f"cat {name[::-1]}", shell=True, text=True),
        "seton",
        functools.partial(write, "notes"),
    ),
    "thread": (in_thread, None, functools.partial(write, "notes")),
    "thread with no code of the user's": (in_plain_thread, "seton", functools.partial(write, "notes")),
    "absent": (optional, None, lambda text: text == "old" or write("override", text)),
    "listing": (lambda name: min(os.listdir(name[::-1])), "seman", lambda text: write(f"names/{text}", "")),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_reading_a_file_counts(inline, calls, way):
    read, argument, store = WAYS[way]

    def fn(row, argument):
        calls.add(0)
        return {"y": read(argument)}

    for text in ("old", "new"):
        store(text)
        for _ in range(2):
            assert inline.map(fn, numbers(1), fn_kwargs={"argument": argument})["y"] == [text]
        assert calls.take() == [0]


COMPILED = {
    # How a library writes `n` items to `path`, and how it counts them.
    "soundfile": ("soundfile.write(path, [0.0] * n, 8000, format='WAV')", "len(soundfile.read(path)[0])"),
    "pyarrow.parquet": (
        "pyarrow.parquet.write_table(pyarrow.table({'v': range(n)}), path)",
        "len(pyarrow.parquet.read_table(path))",
    ),
    "safetensors.numpy": (
        "safetensors.numpy.save_file({'v': np.ones(n)}, path)",
        "len(safetensors.numpy.load_file(filename=path)['v'])",
    ),
    "polars": ("polars.DataFrame({'v': range(n)}).write_csv(path)", "len(polars.read_csv(path))"),
    "cv2": ("cv2.imwrite(path, np.ones((n, 1), 'u1'))", "len(cv2.imread(path))"),
    "h5py": ("h5py.File(path, 'w').create_dataset('v', n).file.close()", "len(h5py.File(path)['v'])"),
    "av": ("Image.new('L', (n, 1)).save(path)", "next(av.open(path).decode()).width"),
}


@pytest.mark.parametrize(
    "library",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "soundfile")) for name in COMPILED],
)
def test_a_path_from_a_row_that_compiled_code_opens(scripts, library):
    store, count = COMPILED[library]
    source = f"""
    import importlib, os, mapper, numpy as np, {library}
    from PIL import Image
    top = "{library.partition(".")[0]}"
    def store(path, n):
        {store}
    def fn(row):
        store(f"copy{{os.getpid()}}.png", 1)
        path = row["name"] + ".png"
        return {{"n": {count}}}
    def late(row):
        path, module = row["name"] + ".png", importlib.import_module("{library[::-1]}"[::-1])
        return {{"n": eval("{count}", {{top: __import__(top), "path": path}})}}
    for workers, one in ((0, fn), (1, fn), (1, late)):
        pool, seen = mapper.Pool(workers=workers, progress=False), []
        for n in (1, 1, 2):
            if n not in [found["n"][0] for found in seen]:
                store(f"a{{workers}}.png", n)
            seen.append(pool.map(one, {{"name": [f"a{{workers}}"]}}))
        print([found["n"][0] for found in seen], seen[0].path == seen[1].path)
    """
    assert scripts.run(source).stdout.splitlines() == ["[1, 1, 2] True"] * 3


def test_what_decides_nothing_costs_no_call(inline, calls, monkeypatch):
    names = ["prompt", "gone", "api_key.txt", ".env", "/etc/hostname", "/proc/self/stat"]
    handler = logging.FileHandler(log := "progress.out")

    def fn(row):
        calls.add(os.environ["HOME"] + os.environ.get("SLURM_JOB_ID", "") + os.environ["SERVICE_KEY"] + log)
        subprocess.run(["cp", "prompt", "copy"], env={**os.environ, "LC_ALL": "C"}, check=True)
        Path("state").write_text(str(time.time()))
        for name in (*names, "state", "copy"):
            if os.path.exists(name):
                Path(name).read_bytes()

    for turn in range(2):
        write("prompt", "same")
        write("api_key.txt", f"key {turn}")
        write(".env", f"MODEL=a\nAPI_KEY={'k' * turn}\n")
        write("gone", "") if not turn else os.unlink("gone")
        handler.emit(logging.makeLogRecord({"msg": "more"}))
        for name in ("HOME", "SLURM_JOB_ID", "SERVICE_KEY", "UNREAD"):
            monkeypatch.setenv(name, f"hunter{turn}")
        path = inline.map(fn, numbers(1)).path
    assert len(calls.take()) == 1
    assert b"SERVICE_KEY" not in (path / "_manifest.json").read_bytes()
    write(".env", "MODEL=b\nAPI_KEY=\n")
    inline.map(fn, numbers(1))
    assert len(calls.take()) == 1
    handler.close()


@pytest.mark.any_backend(slow_on_ray=True)
def test_a_variable_counts_as_a_hash_and_a_key_never(make_pool, calls, monkeypatch):
    def run():
        headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
        fn = lambda row: (calls.add(len(headers)), {"y": os.getenv("MODEL", "unset")})[1]  # noqa: E731
        result = pool.map(fn, numbers(1))
        assert b"large-model" not in (result.path / "_manifest.json").read_bytes()
        return result["y"][0], len(calls.take())

    pool = make_pool(workers=1)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-first-key")
    assert run() == ("unset", 1)
    monkeypatch.setenv("MODEL", "large-model")
    assert run() == ("large-model", 1)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-second-key")
    assert run() == ("large-model", 0)


def test_a_setting_whose_name_looks_secret_is_pointed_out(inline, monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "5")
    with pytest.warns(UserWarning, match="MAX_TOKENS.*would not be noticed"):
        inline.map(lambda row: {"y": os.environ["MAX_TOKENS"]}, numbers(1))
    for limit in ("5", "6"):
        monkeypatch.setenv("MAX_TOKENS", limit)
        assert inline.map(lambda row, y: {"y": y}, numbers(1), fn_kwargs={"y": limit})["y"] == [limit]


def test_a_resume_without_the_variable_loses_no_row(inline, monkeypatch):
    monkeypatch.setenv("STAGE", "a")
    with pytest.raises(mapper.MapError) as caught:
        inline.map(lambda row: {"y": os.environ["STAGE"] * (1 // (1 - row["x"]))}, numbers(2))
    monkeypatch.delenv("STAGE")
    with pytest.raises(mapper.OutputError, match="the variable STAGE has changed"):
        inline.resume(caught.value.path)


def test_version_stands_in_for_all_but_depends_on(inline, monkeypatch):
    def run(**options):
        fn = lambda row: {"y": Path("seen").read_text() + os.environ["STAGE"]}  # noqa: E731
        return inline.map(fn, numbers(1), version="1", depends_on=["tables/*.bin", Path("more")], **options)[
            "y"
        ][0]

    with pytest.raises(mapper.InputError, match=r"depends_on names tables/\*\.bin, but no file"):
        run()
    for name in ("seen", "tables/1.bin", "more/deep/file"):
        write(name, "a")
    monkeypatch.setenv("STAGE", "a")
    assert run() == "aa"
    monkeypatch.setenv("STAGE", "b")
    write("seen", "b")
    write("tables/1.bin", "a")
    assert run() == "aa"
    for text, name in (("c", "tables/1.bin"), ("d", "tables/2.bin"), ("e", "more/deep/file")):
        write("seen", text)
        write(name, text)
        assert run() == text + "b"
    with pytest.raises(ValueError, match="depends_on"):
        inline.map(lambda row: None, numbers(1), depends_on=3)
    for setup in (3, lambda needed: None):
        with pytest.raises(TypeError, match="setup"):
            inline.map(lambda row: None, numbers(1), setup=setup)


def test_a_file_that_changes_during_the_job_is_named_and_its_rows_run_again(make_pool, tmp_path):
    prompt, pool = unnamed("prompt.txt"), make_pool(workers=1)

    def fn(row):
        text = prompt()
        (tmp_path / "begun").touch()
        wait_until(lambda: prompt() == "new")
        return {"y": text}

    write("prompt.txt", "old")
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        future = pool.submit(fn, numbers(2))
        wait_until((tmp_path / "begun").exists)
        write("prompt.txt", "new")
        assert future.result()["y"] == ["old", "new"]
    assert ["while the job ran, prompt.txt has changed" in str(one.message) for one in heard] == [True]
    assert pool.map(fn, numbers(2))["y"] == ["new", "new"]


def test_a_large_file_counts_by_its_change_time(inline, calls):
    def fn(row):
        with open("sthgiew"[::-1], "rb") as file:
            return {"y": os.pread(file.fileno(), 1, 100_000)}

    with open("weights", "wb") as file:
        file.truncate(WHOLE_BYTES + 1)
    assert inline.map(fn, numbers(1))["y"] == [b"\0"]
    time.sleep(0.02)
    with replace_unseen("weights"), open("weights", "r+b") as file:
        os.pwrite(file.fileno(), b"x", 100_000)
    assert inline.map(fn, numbers(1))["y"] == [b"x"]


@pytest.mark.parametrize("name", ["in.csv", "in.parquet"])
def test_an_input_replaced_under_the_same_size_and_time(inline, calls, name):
    def store(text):
        write(name, f"v\n{text}\n") if name.endswith("csv") else write_table(text, name)

    def run(data=name, **options):
        return inline.map(lambda row: (calls.add(0), {"y": row["v"]})[1], data, **options)["y"], len(
            calls.take()
        )

    store("old")
    assert (run(), run(output="out"), mapper.load(name).to_hf()["v"]) == ((["old"], 1), (["old"], 0), ["old"])
    os.chmod(name, 0o600)
    assert run() == run(output="out") == (["old"], 0)
    with replace_unseen(name):
        store("new")
    assert (run(), run(), mapper.load(name).to_hf()["v"]) == ((["new"], 1), (["new"], 0), ["new"])
    for if_changed in ("error", "keep"):
        with pytest.raises(mapper.OutputError, match="holds other bytes"):
            run(output="out", if_changed=if_changed)


def test_an_input_too_large_to_hash_gives_a_warning_where_samples_cannot_tell(inline, calls, monkeypatch):
    monkeypatch.setattr("mapper.plan.basis.HASHED_INPUT_BYTES", 100)
    write_table("old", "in.parquet")
    inline.map(lambda row: calls.add(0), "in.parquet")
    time.sleep(0.02)
    os.chmod("in.parquet", 0o600)
    with pytest.warns(UserWarning, match="in.parquet has been moved, copied or rewritten.*cache=False"):
        inline.map(lambda row: calls.add(0), "in.parquet")
    assert calls.seen() == [0]


def test_rows_from_before_cache_false_are_not_brought_back(inline):
    def fn(row):
        return {"y": os.stat("sgnittes"[::-1]).st_size}  # No open shows this.

    def store(number, rows=10):
        Path("data").mkdir(exist_ok=True)
        pq.write_table(pa.table(numbers(rows)), f"data/{number}.parquet")

    write("settings", "1")
    for number in range(3):
        store(number)
    inline.map(fn, "data")
    write("settings", "22")
    os.rename("data/0.parquet", "aside")
    inline.map(fn, "data", cache=False)
    os.rename("aside", "data/0.parquet")
    store(2, 12)
    assert inline.map(fn, "data")["y"] == [2] * 32


def test_a_fresh_start_says_what_differs(make_pool, capsys):
    def adding(amount):
        return lambda row: {"y": row["x"] + amount}

    pool = make_pool(workers=0, progress=True)
    for amount, rows, said in [
        (1, 2, None),
        (2, 2, "none of the stored rows can be used: the function differs (changed: amount)"),
        (2, 3, "not all of the stored rows can be used: the input differs (2 rows then, 3 now)"),
        (2, 1, None),
    ]:
        pool.map(adding(amount), numbers(rows))
        lines = [line for line in capsys.readouterr().err.splitlines() if "stored rows" in line]
        assert lines == [f"<lambda>: {said}"] * bool(said)
