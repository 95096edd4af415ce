"""Stop the coordinator dead before each of its file operations in turn, then run the job again."""

import json

import pytest
from helpers import slow

# Each trial is a fork of one warm process, which runs the job itself: a kill then stops every step,
# those of commit, widening and publishing among them, and a trial takes milliseconds.
STOPPING = """
    import itertools, json, os, shutil, sys
    from pathlib import Path
    import pyarrow as pa, mapper
    from mapper import Pool, load

    def die_at(step):
        steps = itertools.count()
        def stopping(operation):
            def wrapper(*arguments, **options):
                if next(steps) == step:
                    os._exit(9)
                return operation(*arguments, **options)
            return wrapper
        for name in ("open", "fsync", "rename", "replace", "unlink", "mkdir", "rmdir", "link"):
            setattr(os, name, stopping(getattr(os, name)))

    def in_a_fork(work):
        if not (pid := os.fork()):
            work()
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""

TRIALS = """
    def fn(row):
        with open("calls", "a") as log:
            print(row["x"], file=log)
        return {"v": [None, 1, 0.5][row["x"] // 2]}

    def run(**options):
        with Pool(workers=0, shard_size=2, progress=False) as pool:
            return pool.map(fn, {"x": range(6)}, output="out", **options)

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
    report = json.loads(scripts.run(STOPPING + TRIALS, scenario, stride).stdout)
    undisturbed, trials = report["undisturbed"], report["trials"]
    rows = {"x": list(range(6)), "v": [None, None, 1.0, 1.0, 0.5, 0.5]}
    assert undisturbed == ["x: int64\nv: double", rows, rows, ["_manifest.json"]]
    assert len(trials) > 60 // stride
    before = {"old": [1, 2]} if scenario == "replace" else None
    assert {json.dumps(trial["visible"]) for trial in trials} == {json.dumps(before), json.dumps(rows)}
    for step, trial in enumerate(trials):
        assert (trial["code"], trial["repeated"], trial["state"]) == (9, [], undisturbed), step


# A filter of the user's table, then a map that takes some rows from an earlier job and widens the others,
# and then `path`.
LAYERED_TRIALS = """
    from mapper.results.status import verify

    def fn(row):
        with open("calls", "a") as log:
            print(row["x"], file=log)
        return {"v": [None, 1, 0.5][row["x"] // 3], **({"note": "new"} if row["x"] == 7 else {})}

    def run(rows):
        with Pool(workers=0, shard_size=2, progress=False, cache_dir="cache") as pool:
            data = {"x": rows, "note": list(map(str, rows))}
            result = pool.map(fn, pool.filter(lambda row: row["x"] != 1, data))
        return result, result[:], result.path

    def state():
        result, layered, path = run(ROWS)
        plain = pa.concat_tables(pa.ipc.open_file(one).read_all() for one in sorted(path.glob("*.arrow")))
        others = [one.name for one in path.iterdir() if one.suffix != ".arrow"]
        damage = [verify(folder).damage for folder in Path("cache/results").iterdir()]
        return [str(result.schema), layered, plain.to_pydict(), result[:], others, damage]

    def committed():
        lines = (line for path in Path("cache").glob("results/*/_mapper/journal") for line in path.open())
        segments = [json.loads(line.partition(" ")[2])["segment"] for line in lines]
        kept = [x for x in ROWS if x != 1]
        return {x for one in segments if one["parts"] for x in kept[one["start"] : one["stop"]]}

    ROWS = [8, 0, 1, 4, 2, 7, 3]
    run([0, 1, 2, 3, 4])
    os.rename("cache", "before")
    report, step = {"trials": []}, 0
    while True:
        os.system("rm -rf cache; cp -a before cache")
        code = in_a_fork(lambda: (die_at(step), run(ROWS)))
        kept = committed()
        in_a_fork(lambda: (die_at(step // 2), run(ROWS)))
        open("calls", "w").close()
        trial = {"state": state(), "repeated": sorted({*kept, 0, 2, 3, 4} & set(map(int, open("calls"))))}
        report["trials"].append(trial)
        if not code:
            break
        step += int(sys.argv[1])
    print(json.dumps(report))
"""


@pytest.mark.parametrize("stride", [37, slow(1)])
def test_a_crash_at_any_step_of_layers_loses_no_row_and_repeats_no_finished_call(scripts, stride):
    trials = json.loads(scripts.run(STOPPING + LAYERED_TRIALS, stride).stdout)["trials"]
    rows = {
        "x": [8, 0, 4, 2, 7, 3],
        "note": ["8", "0", "4", "2", "new", "3"],
        "v": [0.5, None, 1, None, 0.5, 1],
    }
    whole = ["x: int64\nnote: string\nv: double", rows, rows, rows, ["_manifest.json"], [{}] * 4]
    assert len(trials) > 150 // stride
    for step, trial in enumerate(trials):
        assert (trial["repeated"], trial["state"]) == ([], whole), step * stride
