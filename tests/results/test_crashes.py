"""Stop the coordinator dead before each of its file operations in turn, then run the job again."""

import json

import pytest
from helpers import slow

# Each trial is a fork of one warm process, which runs the job itself: a kill then stops every step,
# those of commit, widening and publishing among them, and a trial takes milliseconds.
TRIALS = """
    import itertools, json, os, shutil, sys
    from pathlib import Path
    import pyarrow as pa, mapper
    from mapper import Pool, load

    def fn(row):
        with open("calls", "a") as log:
            print(row["x"], file=log)
        return {"v": [None, 1, 0.5][row["x"] // 2]}

    def run(**options):
        with Pool(workers=0, shard_size=2, progress=False) as pool:
            return pool.map(fn, {"x": range(6)}, output="out", **options)

    def die_at(step):
        steps = itertools.count()
        def stopping(operation):
            def wrapper(*arguments, **options):
                if next(steps) == step:
                    os._exit(9)
                return operation(*arguments, **options)
            return wrapper
        for name in ("open", "fsync", "rename", "replace", "unlink", "mkdir", "rmdir"):
            setattr(os, name, stopping(getattr(os, name)))

    def in_a_fork(work):
        if not (pid := os.fork()):
            work()
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def state():
        files = sorted(Path("out").glob("*.arrow"))
        plain = pa.concat_tables(pa.ipc.open_file(path).read_all() for path in files)
        others = sorted(set(os.listdir("out")) - {path.name for path in files})
        return [str(plain.schema), plain.to_pydict(), load("out")[:], others]

    def visible():
        try:
            return load("out")[:]
        except (mapper.CorruptDataError, mapper.InputError):
            return None

    def committed():
        lines = Path("out/_mapper/journal").read_text().splitlines() if Path("out/_mapper/job.json").exists() else []
        segments = [json.loads(line.partition(" ")[2])["segment"] for line in lines]
        return {row for one in segments for row in range(one["start"], one["stop"])}

    replaces = sys.argv[1] == "replace"
    options = {"if_changed": "restart"} if replaces else {}
    run()
    report = {"undisturbed": state(), "trials": []}
    step, seen = 0, None
    while True:
        shutil.rmtree("out")
        if replaces:
            Pool(workers=0, shard_size=1, progress=False).map(lambda row: None, {"old": [1, 2]}, output="out")
        code = in_a_fork(lambda: (die_at(step), run(**options)))
        if not code:
            if seen == visible():
                break
            # Commits that queue up share their syncs, so a run may be shorter than the one before.
            step -= 10
            continue
        seen, kept = visible(), committed()
        in_a_fork(lambda: (die_at(step // 2), run(**options)))  # The recovery is stopped too.
        open("calls", "w").close()
        run(**options)
        repeated = sorted(kept & set(map(int, open("calls"))))
        report["trials"].append({"code": code, "visible": seen, "repeated": repeated, "state": state()})
        step += int(sys.argv[2])
    print(json.dumps(report))
"""


@pytest.mark.parametrize(("scenario", "stride"), [("new", 5), slow("new", 1), slow("replace", 1)])
def test_a_crash_at_any_step_gives_the_result_of_an_undisturbed_run(scripts, scenario, stride):
    report = json.loads(scripts.run(TRIALS, scenario, stride).stdout)
    undisturbed, trials = report["undisturbed"], report["trials"]
    rows = {"x": list(range(6)), "v": [None, None, 1.0, 1.0, 0.5, 0.5]}
    assert undisturbed == ["x: int64\nv: double", rows, rows, ["_manifest.json"]]
    assert len(trials) > 60 // stride
    before = {"old": [1, 2]} if scenario == "replace" else None
    assert {json.dumps(trial["visible"]) for trial in trials} == {json.dumps(before), json.dumps(rows)}
    for step, trial in enumerate(trials):
        assert (trial["code"], trial["repeated"], trial["state"]) == (9, [], undisturbed), step
