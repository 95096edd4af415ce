"""How workers start, what they see, and how they end."""

import functools
import logging
import os
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from random import random as draw

import numpy as np
import psutil
import pytest
from helpers import is_alive, listing, numbers, shards_of, wait_until

import mapper
from mapper_workers.limits import process_bytes, usable_cpus

START_METHODS = [{"start_method": "fork"}, {"start_method": "spawn"}]
EVERY_WAY = [*START_METHODS, {"workers": 0}]


@pytest.mark.parametrize("settings", EVERY_WAY, ids=str)
def test_a_script_with_no_main_guard_runs_once(scripts, settings):
    scripts.write("workers.py", "STEP = 5")
    done = scripts.run(f"""
        import mapper, workers
        print("start")
        with mapper.Pool(**{{"workers": 2, **{settings}}}) as pool:
            print(list(pool.map(lambda row: {{"y": row["x"] + workers.STEP}}, {{"x": [1, 2]}})["y"]))
    """)
    assert done.stdout == "start\n[6, 7]\n"


def test_a_pool_left_open_ends_with_the_interpreter(scripts):
    code = "import mapper, os; print(mapper.Pool(workers=1).map(lambda r: {'p': os.getppid()}, {'x': [1]})[0]['p'])"
    assert not is_alive(int(scripts.python("-c", code).stdout))


def test_imports_stay_light_in_the_caller_and_in_workers(scripts):
    done = scripts.run("""
        import sys, mapper
        def loaded(*names):
            return " ".join(name for name in names if name in sys.modules)
        print(loaded("pyarrow", "pydantic"))
        with mapper.Pool(workers=1, shard_size=3) as pool:
            fn = lambda row: {"v": [{"k": row["s"] or None}], "m": loaded("pandas", "pydantic", "rich")}
            print("".join(pool.map(fn, {"s": ["a", "", "c"] * 3})["m"]))
        print(loaded("torch", "pandas", "ray", "datasets"))
    """)
    assert done.stdout == "\n\n\n"


@pytest.mark.torch
@pytest.mark.slow
def test_a_caller_that_has_used_torch_threads_does_not_hang_its_workers(scripts):
    done = scripts.run("""
        import torch, mapper
        torch.set_num_threads(2)
        def multiply(row):
            torch.set_num_threads(2)
            return {"v": (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0].item(), "r": torch.rand(1).item()}
        multiply(None)
        with mapper.Pool(workers=2, shard_size=1) as pool:
            result = pool.map(multiply, {"x": range(4)})
        print(set(result["v"]), len(set(result["r"])))
    """)
    assert done.stdout == "{300.0} 4\n"


@pytest.mark.parametrize(("variable", "expected"), [(None, 1), ("2", 2)])
def test_native_thread_pools_get_their_share_unless_the_user_chose(
    make_pool, monkeypatch, variable, expected
):
    def threads(row):
        import threadpoolctl

        blas = threadpoolctl.threadpool_info()[0]["num_threads"]
        return {"blas": blas, "omp": os.environ["OMP_NUM_THREADS"]}

    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    row = make_pool(workers=usable_cpus()).map(threads, numbers(1))[0]
    assert (row["blas"], row["omp"]) == (min(expected, usable_cpus()), str(expected))


def test_no_two_workers_share_a_random_stream(make_pool):
    fn = lambda row: {"numpy": np.random.random(), "python": random.random(), "bound": draw()}  # noqa: E731
    result = make_pool(shard_size=5).map(fn, numbers(20))
    assert [len(set(result[name])) for name in ("numpy", "python", "bound")] == [20, 20, 20]


def test_a_captured_generator_is_warned_of(pool):
    generator = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="same copy"):
        pool.map(lambda row: {"v": generator.random()}, numbers(2))


def test_a_worker_exits_after_its_shard_unless_it_was_slow_to_set_up(make_pool, monkeypatch):
    # A busy machine can stall a plain start for longer than the default.
    monkeypatch.setattr("mapper_workers.supervisor.COSTLY_SETUP_SECONDS", 1.0)
    load_model = functools.cache(lambda seconds: time.sleep(seconds))

    def fn(row, seconds):
        load_model(seconds)
        return {"pid": os.getpid()}

    pool = make_pool(workers=1, shard_size=2)
    assert len(set(pool.map(fn, numbers(40), fn_kwargs={"seconds": 0})["pid"])) > 10
    assert len(set(pool.map(fn, numbers(40), fn_kwargs={"seconds": 1.2})["pid"])) == 1


def test_an_import_that_leaves_threads_behind_is_not_forked(scripts):
    scripts.write(
        "site-packages/threaded.py",
        """
        import threading, time
        thread = threading.Thread(target=time.sleep, args=[60], daemon=True)
        thread.start()
    """,
    )
    done = scripts.run(
        """
        import mapper, threaded
        with mapper.Pool(workers=1) as pool:
            print(pool.map(lambda row: {"alive": threaded.thread.is_alive()}, {"x": [0]})[0]["alive"])
    """,
        env={"PYTHONPATH": "site-packages"},
    )
    assert done.stdout == "True\n"


def test_a_slow_row_holds_up_no_other_and_order_is_kept(make_pool, calls):
    def fn(row):
        if row["x"] == 0:
            wait_until(lambda: len(calls.seen()) == 7)
        calls.add(row["x"])
        return {"y": row["x"]}

    assert make_pool(shard_size=1).map(fn, numbers(8))["y"] == list(range(8))
    assert calls.seen() == [1, 2, 3, 4, 5, 6, 7, 0]


def test_a_costly_stretch_is_shared_out_and_no_row_runs_twice(pool, calls):
    def fn(row):
        calls.add(row["x"])
        time.sleep(0.05 * (row["x"] < 40))
        return {"rank": row["x"] < 40 and os.getpid() or 0}  # noqa: RUF021

    assert len(set(pool.map(fn, numbers(1000))[:40]["rank"])) > 1
    assert sorted(calls.seen()) == list(range(1000))


def test_on_return_every_row_is_readable_and_the_folder_never_changes(make_pool):
    pool = make_pool(shard_size=1)
    result = pool.map(lambda row: time.sleep(2 * (row["x"] == 3)), numbers(4))
    before = listing(result.path)
    assert result["x"] == [0, 1, 2, 3]
    pool.close()
    assert listing(result.path) == before
    assert len(before) == len(shards_of(result.path)) + 1


@pytest.mark.slow
def test_large_results_do_not_pile_up_in_a_worker(make_pool):
    def fn(row):
        return {"blob": os.urandom(10**6) if row["x"] >= 100 else b"", "memory": process_bytes(os.getpid())}

    memory = make_pool(workers=1, shard_size=1100, durable=False).map(fn, numbers(1100))["memory"]
    assert max(memory) - min(memory) < 50e6


def test_the_function_may_start_processes_and_none_outlives_the_pool(make_pool):
    def square(value):
        return value * value

    def fn(row):
        import multiprocessing
        import subprocess

        with multiprocessing.get_context("fork").Pool(1) as inner:
            total = inner.apply(abs, [-square(row["x"])])
        strays = [
            subprocess.Popen(["sleep", "600"], start_new_session=leaves).pid for leaves in (False, True)
        ]
        return {"total": total, "pids": [os.getpid(), os.getppid(), *strays]}

    with make_pool() as pool:
        result = pool.map(fn, numbers(3))
    assert result["total"] == [0, 1, 4]
    assert not any(is_alive(pid) for pids in result["pids"] for pid in pids)
    with pytest.raises(mapper.MapperError, match="closed"):
        pool.map(fn, numbers(3))


def test_each_job_sees_the_callers_present_environment_and_folder(pool, tmp_path, monkeypatch):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("STAGE", name)
        row = pool.map(
            lambda row: {"seen": [os.environ["STAGE"], os.path.basename(os.getcwd())]},
            numbers(1),
            cache=False,
        )[0]
        assert row["seen"] == [name, name]


def test_jobs_from_several_threads_share_the_workers(make_pool, tmp_path):
    def fn(row, rank, job):
        claim = tmp_path / f"rank-{rank}"
        claim.touch(exist_ok=False)
        time.sleep(0.02)
        claim.unlink()
        return {"y": row["x"] * job, "rank": rank}

    pool = make_pool(shard_size=2)
    with ThreadPoolExecutor(4) as threads:
        results = list(
            threads.map(
                lambda job: pool.map(fn, numbers(10), with_rank=True, fn_kwargs={"job": job}), range(4)
            )
        )
    assert [list(result["y"]) for result in results] == [[x * job for x in range(10)] for job in range(4)]
    assert {rank for result in results for rank in result["rank"]} == {0, 1}


def test_closing_the_pool_stops_a_job_in_another_thread(pool, calls):
    with ThreadPoolExecutor(1) as threads:
        job = threads.submit(pool.map, lambda row: (calls.add(os.getpid()), time.sleep(600)), numbers(2))
        wait_until(calls.seen)
        pool.close()
        with pytest.raises(mapper.MapperError, match="closed during the job"):
            job.result()
    assert not any(map(is_alive, calls.seen()))


def test_jobs_leave_no_descriptors_or_threads_behind(make_pool):
    pool = make_pool(shard_size=1)
    counts = []
    for _ in range(3):
        pool.map(lambda row: {"y": 1}, numbers(10), cache=False)
        counts.append((psutil.Process().num_fds(), threading.active_count()))
    assert counts[2] <= counts[0]


def test_no_workers_means_the_callers_own_thread_and_objects(make_pool):
    seen = []
    make_pool(workers=0).map(lambda row: seen.append((os.getpid(), threading.get_ident())), numbers(2))
    assert seen == [(os.getpid(), threading.get_ident())] * 2


class Notice(UserWarning):
    pass


@pytest.mark.parametrize("settings", START_METHODS, ids=str)
@pytest.mark.any_backend(slow_on_ray=[str({"start_method": "spawn"})])
def test_what_workers_print_log_and_warn_reaches_the_caller(make_pool, capsys, caplog, calls, settings):
    def fn(row):
        calls.meet(2)
        print("out", row["x"], "é [bold]")
        os.write(2, b"native\n")
        sys.stdout.write("unfinished")
        logging.getLogger("app").info("row %d", row["x"], extra={"tag": "t"})
        logging.getLogger("app").debug("too fine")
        warnings.warn("mind this", Notice, stacklevel=1)

    with caplog.at_level(logging.INFO, "app"), pytest.warns(Notice, match="mind this") as warned:
        make_pool(shard_size=1, **settings).map(fn, numbers(2))
    printed = capsys.readouterr()
    assert sorted(printed.out.splitlines()) == [
        "out 0 é [bold]",
        "out 1 é [bold]",
        "unfinished",
        "unfinished",
    ]
    assert printed.err == "native\n" * 2
    assert sorted((record.getMessage(), record.tag) for record in caplog.records) == [
        ("row 0", "t"),
        ("row 1", "t"),
    ]
    assert len(warned) == 1


def test_a_flood_of_output_arrives_whole(pool, capsys):
    pool.map(lambda row: print(f"{row['x']:0999}"), numbers(5000))
    assert sorted(map(int, capsys.readouterr().out.splitlines())) == list(range(5000))
