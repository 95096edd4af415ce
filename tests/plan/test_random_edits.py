"""After any series of edits, every step of a pipeline gives what it would give if computed afresh."""

import collections
import copy
import dataclasses
import itertools
import os
import pickle
import random
import re
import shutil
import signal
import sys
import traceback
from typing import NamedTuple

import pyarrow as pa
import pyarrow.dataset
import pytest
from helpers import Calls, slow
from random_inputs import COLUMN_EDITS, FIELDS, ROW_EDITS, Input
from random_steps import LOOKUP_FILES, VIEWS, Job, Step

import mapper
from mapper import cli
from mapper.compute import any_order

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*fork.*:DeprecationWarning")

EDITS_A_SEED = 6
MOST_STEPS = 5
SHARD_SIZES = ["auto", 5, 16, 1000]
REFUSALS = mapper.SchemaError, mapper.MapError
FILE_EVENTS = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
KILLED = 9
SMALL_LIMITS = {
    "compute.chunks.CHUNK_ROWS": 3,
    "values.batches.AMPLE_ROWS": 2,
    "compute.chunks.SMALL_BATCH_BYTES": 0,
    "compute.chunks.MAX_NARROW_SHARE": 1,
    "compute.strands.MAX_LINKED_FILES": 2,
    "coordinator.crew.LIGHT_BYTES": 0,
    "coordinator.layering.MIN_SHARE_IN_USE": 0.5,
    "plan.matching.JOINED_AT_ONCE": 4,
    "plan.matching.KEYS_A_TASK": 7,
    "sources.tracing.BLOCK_BYTES": 500,
    "sources.views.rows.MAX_GATHER_ROWS": 6,
    "values.batches.RUN_BYTES": 8,
}
"""With these, some tens of rows take the paths of a large input."""
MANY_PIECES = {
    "compute.in_order.SLOW_CALL_SECONDS": 0,
    "compute.in_order.SMALL_OUTPUT_BYTES_A_SECOND": float("inf"),
    "compute.share.BLOCK_CALLS": 11,
    "compute.step.STEP_SECONDS": 0.0004,
    "compute.step.STEP_SECONDS_A_COLUMN": 0,
    "coordinator.joins.JOINED_ROWS": 30,
    "coordinator.joins.WORTH_JOINING_EARLY": 4,
    "coordinator.mapping.KEEP_SECONDS": 0,
}
"""With these, they take those of a long job of slow calls."""
RANDOM_PART_OF_A_NAME = re.compile(r"\b(?!\d{20}-)[0-9a-f]{8,}")


def described(dataset):
    """Plain values only: a mapped file that a later edit truncates must not be read again."""
    table = dataset.to_arrow()
    table.validate(full=True)
    return {
        **described_table(table),
        "rows by index": repr(dataset[[len(dataset) - 1, 0]]) if len(dataset) else None,
        "failures": [(one.row, one.kind, one.message) for one in dataset.failures],
    }


def described_table(table):
    return {"schema": table.schema, "rows": [repr(row) for row in table.to_pylist()]}


def assert_same(found, expected):
    assert found["schema"].equals(expected["schema"], check_metadata=True), (
        f"{found['schema']}\n\nis not\n\n{expected['schema']}"
    )
    for aspect in found:
        assert found[aspect] == expected[aspect], aspect


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@dataclasses.dataclass
class Script:
    """All that the user edits."""

    input: Input
    steps: list[Step]
    lookups: list[str]

    def function_of(self, step):
        return repr((step.job, self.lookups if step.job.reads_files else None))


class Previewing:
    def __init__(self, pool):
        self.pool = pool

    def __getattr__(self, method):
        return lambda *arguments, **options: repr(self.pool.preview(*arguments, 5, method=method, **options))


class Fresh(NamedTuple):
    """A step computed from nothing. It has no `result` if it was refused."""

    given: dict
    result: mapper.Dataset | None
    expected: dict | None
    rows_run: int


class Trial:
    """One user's cache, and the edits that they make."""

    def __init__(self, seed, folder, workers, has_slow_calls=False):
        self.whims = random.Random(seed) if has_slow_calls else None
        self.rng, self.folder, self.workers = random.Random(seed), folder, workers
        self.cache, self.calls = folder / "cache", Calls(folder / "calls.log")
        self.lookup_stem = str(folder / "lookup")
        self.log, self.earlier_scripts = [], []
        self.fresh_pool = self.new_pool(workers=0, cache_dir=folder / "fresh-cache", shard_size=10**6)
        self.shard_size = self.rng.choice(SHARD_SIZES)
        self.pool = self.new_pool()
        self.fresh_steps = {}
        self.columns_before = {}
        self.refused_step = self.uncached_step = None
        self.cache_paths = {}
        self.last_answered = {}
        self.reusable_rows = self.reused_rows = 0
        self.script = Script(Input.random(self.rng), [], ["first"] * LOOKUP_FILES)
        for _ in range(self.rng.choice([1, 1, 2, 2, 2, 3, 3, 4, MOST_STEPS])):
            self.log.append(f"insert_step: {self.insert_step()}")

    def new_pool(self, **settings):
        if "shard_size" not in settings:
            settings["shard_size"] = self.shard_size
        defaults = {"workers": self.workers, "cache_dir": self.cache, "durable": False, "progress": False}
        return mapper.Pool(**defaults | settings)

    def close(self):
        self.pool.close()
        self.fresh_pool.close()

    def load(self):
        for number, text in enumerate(self.script.lookups):
            path = self.folder / f"lookup{number}.txt"
            if not path.exists() or path.read_text() != text:
                path.write_text(text)
        return self.script.input.load(self.folder / "data")

    def run(self, pool, step, dataset, **options):
        if step.output:
            options |= {"output": self.folder / "outputs" / step.output, "if_changed": "restart"}
        arguments = step.viewed(dataset), self.calls, self.lookup_stem
        if self.whims and not {"seed", "async"} & set(step.job.flags) and self.whims.random() < 0.5:
            options["threads"] = 3
        if self.whims and options.get("cache", True) and self.whims.random() < 0.3:
            step.job.run(Previewing(pool), *arguments, **options)
        if self.whims and self.whims.random() < 0.2 and options.get("cache", True):
            options["retry_failed"] = True
        return step.job.run(pool, *arguments, **options)

    def afresh(self, lineage, step, dataset):
        """Computed once for each input and steps so far, which halves the test's time."""
        if lineage not in self.fresh_steps:
            dataset = step.viewed(dataset)
            options = {"cache": False, "output": self.folder / "fresh" / str(len(self.fresh_steps))}
            try:
                result = step.job.run(self.fresh_pool, dataset, self.calls, self.lookup_stem, **options)
            except REFUSALS:
                result = None
            expected = None if result is None else described(result)
            given = described_table(dataset.to_arrow())
            self.fresh_steps[lineage] = Fresh(given, result, expected, sum(self.calls.take()))
        return self.fresh_steps[lineage]

    def check(self):
        """Runs the pipeline both ways. Gives the last step that has a result, the result, and its description."""
        dataset = fresh_dataset = self.load()
        lineage = (repr(self.script.input), pa.schema(self.script.input.fields).serialize().to_pybytes())
        last, self.refused_step = None, None
        uncached, self.uncached_step = self.uncached_step, None
        for index, step in enumerate(self.script.steps):
            self.log.append(f"    step {index}: {step}")
            lineage += (step.views, self.script.function_of(step))
            fresh = self.afresh(lineage, step, fresh_dataset)
            self.columns_before[index] = fresh.given["schema"].names
            if fresh.result is None:
                with pytest.raises(REFUSALS):
                    self.run(self.pool, step, dataset, cache=index != uncached)
                self.calls.take()
                self.refused_step = index
                break
            dataset, fresh_dataset = self.run(self.pool, step, dataset, cache=index != uncached), fresh.result
            rows_run = sum(self.calls.take())
            self.log[-1] += f" ran {rows_run} rows of {fresh.rows_run}"
            assert_same(described(dataset), fresh.expected)
            if index == uncached:
                assert rows_run == fresh.rows_run
            self.tally_reuse(step, fresh, rows_run, is_cached=index != uncached)
            self.note_cache_paths()
            last = step, dataset, fresh.expected
        return last

    def tally_reuse(self, step, fresh, rows_run, is_cached):
        """Counts, where a step's input was edited, the rows that it had answered before, and those not run."""
        if step.output or not step.job.must_reuse_moved_rows:
            return
        setting = self.script.function_of(step), fresh.given["schema"].serialize().to_pybytes()
        rows, failed = fresh.given["rows"], {row for row, *_ in fresh.expected["failures"]}
        answered = [row for index, row in enumerate(rows) if index not in failed]
        earlier_setting, before = self.last_answered.get(step.job, (None, []))
        if is_cached and setting == earlier_setting and answered != before:
            reusable = (collections.Counter(answered) & collections.Counter(before)).total()
            self.reusable_rows += reusable
            self.reused_rows += min(reusable, fresh.rows_run - rows_run)
        self.last_answered[step.job] = setting, answered

    def note_cache_paths(self):
        """Keeps them in order of appearance, since their names differ between two runs of one seed."""
        new = [path for path in self.cache.rglob("*") if path not in self.cache_paths]
        self.cache_paths |= dict.fromkeys(sorted(new, key=self.stable_name))

    def stable_name(self, path):
        return RANDOM_PART_OF_A_NAME.sub("*", str(path.relative_to(self.cache)))

    def some_step(self):
        return self.rng.randrange(len(self.script.steps))

    def alter(self, index, **changes):
        self.script.steps[index] = dataclasses.replace(self.script.steps[index], **changes)
        return index

    def new_job(self, index):
        return Job.random(self.rng, self.columns_before.get(index, list(FIELDS)))

    def edit_input(self, edits):
        edit = self.rng.choice(edits)
        edit(self.script.input, self.rng)
        return edit.__name__

    def edit_rows(self):
        return self.edit_input(ROW_EDITS)

    def edit_columns(self):
        return self.edit_input(COLUMN_EDITS)

    def add_view(self):
        index, view = self.some_step(), (self.rng.choice(list(VIEWS)), self.rng.randrange(100))
        return self.alter(index, views=(*self.script.steps[index].views[-1:], view))

    def remove_views(self):
        with_views = [index for index, step in enumerate(self.script.steps) if step.views]
        return self.alter(self.rng.choice(with_views), views=()) if with_views else self.add_view()

    def change_function(self):
        index = self.some_step() if self.refused_step is None else self.refused_step
        return self.alter(index, job=self.new_job(index))

    def change_constant(self):
        job = self.script.steps[index := self.some_step()].job
        return self.alter(index, job=dataclasses.replace(job, constant=(job.constant + 1) % 3))

    def change_lookup(self):
        number = self.rng.choice([0, *range(LOOKUP_FILES)])
        self.script.lookups[number] = f"{self.rng.randrange(10**5):05}"
        return number

    def insert_step(self):
        if len(self.script.steps) == MOST_STEPS:
            return self.remove_step()
        index = self.rng.randint(0, len(self.script.steps))
        self.script.steps.insert(index, Step(self.new_job(index)))
        return index

    def remove_step(self):
        if len(self.script.steps) == 1:
            return self.insert_step()
        del self.script.steps[index := self.some_step()]
        return index

    def move_between_cache_and_output(self):
        index = self.some_step()
        return self.alter(index, output=None if self.script.steps[index].output else str(len(self.log)))

    def go_back(self):
        self.script = copy.deepcopy(self.rng.choice(self.earlier_scripts))

    def change_shard_size(self):
        self.shard_size = self.rng.choice(SHARD_SIZES)
        self.pool.close()
        self.pool = self.new_pool()
        return f"{self.shard_size}, and {self.edit_rows()}"

    def run_uncached(self):
        self.uncached_step = self.some_step()
        return self.uncached_step

    def clean_cache(self):
        flags = self.rng.choice([[], ["--all"]])
        assert cli.main(["cache", "clean", "--cache-dir", str(self.cache), *flags]) == 0
        self.last_answered.clear()
        return flags

    def damage_cache(self):
        paths = [path for path in self.cache_paths if path.exists()]
        if not paths:
            return None
        # The newest files are those that the next run is likeliest to want.
        path = paths[-1 - int(self.rng.random() ** 2 * len(paths))]
        how, share = self.rng.choice(["delete", "truncate", "overwrite"]), self.rng.random()
        if how == "delete" or path.is_dir():
            how = "delete"
            remove(path)
        elif how == "truncate":
            os.truncate(path, int(share * path.stat().st_size))
        else:
            with open(path, "r+b") as file:
                file.seek(offset := int(share * path.stat().st_size))
                inverted = bytes(byte ^ 0xFF for byte in file.read(16))
                file.seek(offset)
                file.write(inverted)
        self.last_answered.clear()
        return f"{how} {self.stable_name(path)} at {share:.0%}, and {self.perhaps_edit()}"

    def perhaps_edit(self):
        edit = self.rng.choice([None, self.edit_rows, self.edit_rows, self.add_view, self.edit_columns])
        return "no edit" if edit is None else f"{edit.__name__}: {edit()}"

    def interrupt(self):
        edit = self.rng.choice([self.edit_rows, self.change_constant, self.change_function])
        edited = f"{edit.__name__}: {edit()}"
        how = self.rng.choice(["kill in a call", "kill at a file", "raise", "defer"])
        countdown = int(self.rng.random() ** 2 * 40)
        dataset = self.load()
        if not (pid := os.fork()):
            self.run_until_stopped(dataset, how, countdown)
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        self.calls.take()
        self.note_cache_paths()
        assert code in (0, KILLED), f"{edited}, {how} after {countdown}"
        return f"{edited}, {how} after {countdown} (exit {code}), and {self.perhaps_edit()}"

    def run_until_stopped(self, dataset, how, countdown):
        """In a forked child. An audit hook does the stopping, so that the function is the same afterwards."""
        moments = itertools.count()

        def stop(event, arguments):
            is_call = event == "open" and arguments[0] == self.calls.path
            if (event in FILE_EVENTS if how == "kill at a file" else is_call) and next(moments) == countdown:
                if how.startswith("kill"):
                    os._exit(KILLED)
                raise RuntimeError("a passing failure")

        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(120)  # A child that hangs must not outlive the test.
            pool = self.new_pool(workers=0)
            sys.addaudithook(stop)
            # Under "skip", a passing failure would rightly stay in the result.
            options = {} if how.startswith("kill") else {"on_error": how}
            for step in self.script.steps:
                dataset = self.run(pool, step, dataset, **options)
        except REFUSALS:
            pass
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(1)
        os._exit(0)

    def check_path(self, result, expected):
        self.log.append("use path")
        plain = pyarrow.dataset.dataset(result.path, format="arrow").to_table()
        assert_same(described_table(plain), expected)
        assert_same(described(mapper.load(result.path)), expected)
        self.note_cache_paths()

    def check_alone(self, step, result, expected):
        """Finds the result's folder in its pickle, since `path` would first make it whole."""
        self.log.append("delete all but the last result")
        pickled = pickle.dumps(result)
        folders = [*self.cache.glob("*/*"), *self.folder.glob("outputs/*"), *self.folder.glob("data/*")]
        if step.output:
            own = [self.folder / "outputs" / step.output]
        else:
            own = [
                path
                for path in self.cache.glob("results/*")
                if re.search(f"{path.name}(?!-)".encode(), pickled)
            ]
            assert len(own) == 1
            own.append(self.cache / "annexes" / own[0].name)
        for path in set(folders) - set(own):
            remove(path)
        self.last_answered.clear()
        assert_same(described(result), expected)
        assert_same(described(pickle.loads(pickled)), expected)

    def edit(self):
        steps = self.script.steps
        weights = {
            self.edit_rows: 12,
            self.edit_columns: 5,
            self.add_view: 6,
            self.remove_views: 2,
            self.change_function: 2 if self.refused_step is None else 40,
            self.change_constant: 2,
            self.change_lookup: 8 * any(step.job.reads_files for step in steps),
            self.insert_step: 3,
            self.remove_step: 2,
            self.move_between_cache_and_output: 3,
            self.go_back: 2,
            self.change_shard_size: 2,
            self.run_uncached: 2,
            self.clean_cache: 1,
            self.damage_cache: 4,
            self.interrupt: 4,
        }
        self.earlier_scripts.append(copy.deepcopy(self.script))
        [edit] = self.rng.choices(list(weights), list(weights.values()))
        self.log.append(edit.__name__)
        self.log[-1] += f": {edit()}"

    def begin(self):
        """Starts with an edit that leaves rows to reuse, so that every seed has some to count."""
        while not self.script.steps[0].job.must_reuse_moved_rows or not self.check():
            self.alter(0, job=self.new_job(0))
        self.log.append("reorder_rows")
        self.script.input.reorder_rows(self.rng)
        self.check()

    def edit_and_check(self):
        self.edit()
        last, chance = self.check(), self.rng.random()
        if last and chance < 0.12:
            self.check_path(*last[1:])
        elif last and chance < 0.18:
            self.check_alone(*last)


@pytest.mark.parametrize(
    ("seed", "workers"),
    [slow(0, 2), *((seed, 0) for seed in range(1, 3)), *(slow(seed, 0) for seed in range(3, 126))],
)
def test_an_edited_pipeline_equals_a_fresh_one_and_runs_fewer_rows(seed, workers, tmp_path, monkeypatch):
    for name, value in SMALL_LIMITS.items() if seed % 2 else ():
        monkeypatch.setattr(f"mapper.{name}", value)
    edit_at_random(seed, Trial(seed, tmp_path, workers))


@pytest.mark.parametrize("seed", [1000, *map(slow, range(1001, 1080))])
def test_so_it_does_with_previews_and_with_answers_that_come_in_pieces_and_in_any_order(
    seed, tmp_path, monkeypatch
):
    def keep_shuffled(self, answers):
        rng.shuffle(answers)
        for start in range(3):
            keep(self, answers[start::3])

    rng, keep = random.Random(seed), any_order._Keeper.keep
    monkeypatch.setattr(any_order._Keeper, "keep", keep_shuffled)
    for name, value in (MANY_PIECES | (SMALL_LIMITS if seed % 4 == 1 else {})).items():
        monkeypatch.setattr(f"mapper.{name}", value)
    edit_at_random(seed, Trial(seed, tmp_path, 0, has_slow_calls=True))


def edit_at_random(seed, trial):
    try:
        trial.begin()
        for _ in range(EDITS_A_SEED):
            trial.edit_and_check()
        assert trial.reused_rows > trial.reusable_rows / 2, "too few rows were reused"
    except BaseException:
        print(f"Seed {seed}:", *trial.log, sep="\n")
        raise
    finally:
        trial.close()
