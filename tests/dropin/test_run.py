"""`mapper run`, as a user's shell sees it."""

import json
import signal

import pytest
from helpers import REPOSITORY, files_in, is_alive, wait_until

RUN = ("-m", "mapper", "run")
LOOK = """
    import json, os, sys
    os.chdir("/")
    loaded = sorted(sys.modules.keys() & {"datasets", "numpy", "pyarrow", "multiprocessing"})
    main = sys.modules["__main__"].__dict__ is globals()
    print(json.dumps([__name__, __file__, __package__, sys.argv, sys.path[0], loaded, main]))
    sys.exit(7)
"""
MAP = """
    import os, sys, datasets

    def double(row):
        with open("calls.log", "a") as log:
            print(row["x"], file=log)
        return {"y": 2 * row["x"]}

    data = datasets.load_from_disk("saved")
"""


@pytest.mark.parametrize("program", [["tools/look.py"], ["-m", "tools.look"]])
def test_a_script_sees_what_it_sees_under_python(program, scripts):
    scripts.write("tools/look.py", LOOK)
    arguments = [*program, "--all-calls", "-m", "--", "a b", "--help"]
    ours, plain = (scripts.python(*launcher, *arguments, code=7).stdout for launcher in (RUN, ()))
    assert json.loads(ours) == json.loads(plain)


def test_errors_are_the_scripts_own_and_so_is_a_package_named_datasets(scripts):
    scripts.write("datasets/__init__.py", "Dataset = 3")
    scripts.write("a.py", "import datasets, mapper; raise mapper.InputError(datasets.Dataset)")
    assert scripts.python(*RUN, "a.py", code=1).stderr.endswith("InputError: 3\n")
    assert "there is no file b.py" in scripts.python(*RUN, "b.py", code=2).stderr
    assert "nothing to run" in scripts.python(*RUN, code=2).stderr


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, -2), (signal.SIGTERM, -15), (signal.SIGUSR1, 5)]
)
def test_signals_reach_the_script(number, code, scripts):
    source = "import signal, time; signal.signal(signal.SIGUSR1, lambda *_: exit(5)); print(flush=True); time.sleep(30)"
    process = scripts.start(*RUN, scripts.write("a.py", source))
    process.stdout.readline()
    process.send_signal(number)
    assert process.wait(20) == code


@pytest.mark.slow
def test_calls_without_the_cache_leave_nothing_behind(scripts, saved):
    more = """
    mixed = lambda row: {"z": 0.5 if row["x"] % 2 else 0}
    first = data.map(double, num_proc=2, load_from_cache_file=False).map(mixed, load_from_cache_file=False)
    datasets.disable_caching()
    print(sum(first.map(double).filter(lambda row: row["z"], num_proc=2)["y"]))
    import psutil
    print(*(one.pid for one in psutil.Process().children(recursive=True)))
    """
    before = files_in(scripts.folder / "saved")
    total, pids = scripts.python(*RUN, "--all-calls", scripts.write("a.py", MAP + more)).stdout.splitlines()
    assert (total, len((scripts.folder / "calls.log").read_text().split())) == ("72", 24)
    assert (files_in(scripts.folder / "cache"), files_in(scripts.folder / "saved")) == ({}, before)
    assert pids
    wait_until(lambda: not any(is_alive(int(pid)) for pid in pids.split()))


@pytest.mark.slow
@pytest.mark.torch
def test_ranks_under_torchrun_compute_a_call_once(scripts, saved):
    more = """
    import time
    result = data.map(lambda row: time.sleep(0.2) or double(row), num_proc=2)
    open(f"rank{os.environ['RANK']}", "w").write(f"{result._fingerprint} {sum(result['y'])}")
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", "3", "--master-addr", "127.0.0.1"]
    offline = [str(REPOSITORY / "benchmarks" / "offline")]
    scripts.python(*torchrun, *RUN, scripts.write("a.py", MAP + more), wrapper=offline)
    [said] = {(scripts.folder / f"rank{rank}").read_text() for rank in range(3)}
    assert (said.split()[1], len((scripts.folder / "calls.log").read_text().split())) == ("132", 12)
