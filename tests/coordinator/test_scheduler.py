"""The scheduler's decisions, with no process started."""

import random
from itertools import pairwise

import pytest

from mapper import Failure
from mapper.compute.plan import Plan
from mapper.compute.share import Split
from mapper.coordinator.scheduler import (
    Heartbeat,
    Interrupt,
    Policy,
    RowsFailed,
    Run,
    Scheduler,
    Shortened,
    Span,
    SpanLost,
    TaskEnded,
    Tell,
    WorkerFree,
)
from mapper_workers.protocol import Call, Died, TaskStatus


class Chaos:
    """Workers that finish, stop short, fail and die in any order. Some rows always kill their worker."""

    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        grid, self.total = pick.choice([1, 1, 3, 10]), pick.randrange(120)
        on_error = pick.choice(["raise", "defer", "skip"])
        self.plan = Plan(
            grid=grid, on_error=on_error, max_errors=pick.choice([None, 3]), retries=pick.randrange(2)
        )
        self.policy = Policy(pick.randint(1, 5), self.plan, pick.choice([None, None, 1, 7]))
        edges = sorted({0, self.total, *(grid * pick.randrange(self.total // grid + 1) for _ in range(4))})
        self.done, gaps = [], []
        for span in map(Span._make, pairwise(edges)):
            (self.done if pick.random() < 0.3 else gaps).append(span)
        self.scheduler = Scheduler(gaps, self.policy)
        self.rows_to_do = sum(gap.rows for gap in gaps)
        self.deadly = set(pick.sample(range(self.total), min(self.total, pick.randrange(3))))
        self.accidents = pick.choice([0, 30])
        self.running = {}

    def tell(self, event):
        for instruction in self.scheduler.handle(event):
            if isinstance(instruction, Run):
                self.running[instruction.task_id] = instruction
            else:
                assert instruction.task_id in self.running
        self.check_invariants()

    def check_invariants(self):
        scheduler, grid = self.scheduler, self.plan.grid
        gaps = [gap.span for gap in scheduler._gaps]
        spans = sorted(gaps + [task.span for task in scheduler._running.values()])
        assert all(span.rows > 0 and span.start % grid == 0 for span in spans)
        assert all(first.stop <= second.start for first, second in pairwise(spans))
        assert scheduler._gap_rows == sum(gap.rows for gap in gaps)
        given_up = sum(min(grid, self.total - one.row // grid * grid) for one in scheduler.failures)
        assert sum(span.rows for span in spans) + scheduler.done_rows + given_up == self.rows_to_do
        assert len(scheduler._running) <= self.policy.workers
        assert 1 <= scheduler._concurrency <= self.policy.workers

    def calls_of(self, run):
        sizes = {
            start: min(self.plan.grid, run.span.stop - start) for start in range(*run.span, self.plan.grid)
        }
        return [Call(start, size, size) for start, size in sizes.items()]

    def step(self):
        pick = self.random
        if not self.running or pick.random() < 0.4:
            self.tell(WorkerFree())
        elif pick.random() < 0.2:
            self.tell(
                Heartbeat(
                    {
                        key: TaskStatus(pick.choice(self.calls_of(run)), pick.uniform(0, 9), 0, 0)
                        for key, run in self.running.items()
                    },
                    True,
                )
            )
        elif self.accidents and pick.random() < 0.3:
            self.accidents -= 1
            self.accident()
        else:
            self.work(self.running.pop(pick.choice(list(self.running))))

    def accident(self):
        pick = self.random
        if self.done and self.scheduler.done_rows >= self.done[-1].rows and pick.random() < 0.2:
            self.tell(SpanLost(self.done.pop()))
            return
        run = self.running.pop(pick.choice(list(self.running)))
        call = pick.choice(self.calls_of(run))
        if self.plan.on_error != "skip" and pick.random() < 0.1:
            self.end(run, call.position, failure=Failure(call.position, "exception", ""))
        else:
            self.tell(
                Died(
                    run.task_id,
                    pick.choice(["crash", "memory", "timeout", "evicted"]),
                    "",
                    pick.choice([call, None]),
                )
            )

    def work(self, run):
        calls = self.calls_of(run)
        calls = calls[: self.random.choice([len(calls), self.random.randint(1, len(calls))])]
        for call in calls:
            if call not in run.fatal_calls and self.deadly & set(
                range(call.position, call.position + call.size)
            ):
                self.tell(Died(run.task_id, "crash", "", call))
                return
        self.end(
            run, calls[-1].position + calls[-1].size, skipped=sum(call in run.fatal_calls for call in calls)
        )

    def end(self, run, reached, **outcome):
        if reached > run.span.start:
            self.done.append(Span(run.span.start, reached))
        self.tell(TaskEnded(run.task_id, reached, self.random.uniform(0, 30), **outcome))


@pytest.mark.parametrize("first_seed", range(0, 3000, 1000))
def test_for_any_order_of_events_ranges_tile_the_input_once_and_the_job_ends(first_seed):
    completed = 0
    for seed in range(first_seed, first_seed + 1000):
        chaos = Chaos(seed)
        chaos.done, earlier = [], chaos.done
        for _ in range(5000):
            if chaos.scheduler.is_over:
                break
            chaos.step()
        scheduler, grid = chaos.scheduler, chaos.plan.grid
        assert scheduler.is_over, seed
        rows = [row for span in earlier + chaos.done for row in range(*span)]
        rows += [
            row
            for failure in scheduler.failures
            for row in range(failure.row, min(failure.row + grid, chaos.total))
        ]
        assert len(rows) == len(set(rows)), seed
        if scheduler.is_halted:
            assert scheduler.failures or scheduler.has_too_many_errors, seed
        else:
            assert sorted(rows) == list(range(chaos.total)), seed
            completed += 1
    assert completed > 400


def start(scheduler):
    [run] = scheduler.handle(WorkerFree())
    return run


def test_automatic_shards_follow_the_measured_pace():
    scheduler = Scheduler([Span(0, 10**6)], Policy(workers=2, plan=Plan()))
    scheduler.handle(TaskEnded(start(scheduler).task_id, reached=2000, seconds=20))
    assert start(scheduler).span == Span(2000, 3000)


def shards_for(rows, seconds_for, columns=0, **policy):
    scheduler, spans = Scheduler([Span(0, rows)], Policy(2, Plan(), **policy)), []
    while scheduler.wants_worker:
        for run in [*scheduler.handle(WorkerFree()), *scheduler.handle(WorkerFree())]:
            spans.append(span := run.span)
            scheduler.handle(TaskEnded(run.task_id, span.stop, seconds_for(span.rows), columns=columns))
    return spans


def test_what_columns_cost_a_shard_does_not_make_shards_small():
    assert len(shards_for(1000, lambda rows: 1 + rows * 1e-4, columns=3000)) <= 4
    assert len(shards_for(1000, lambda rows: 1 + rows * 0.5, columns=3000)) > 30


@pytest.mark.parametrize("shard_size", [None, 5000])
def test_a_shard_takes_in_several_files_only_if_they_are_many_and_little_work(shard_size):
    def stops(files, seconds_a_row):
        edges = range(10, 10 * files + 1, 10)
        spans = shards_for(
            10 * files, lambda rows: 0.01 + rows * seconds_a_row, shard_size=shard_size, file_edges=edges
        )
        return {span.stop for span in spans}, set(edges)

    for found, edges in (stops(100, 1e-5), stops(1000, 0.02)):
        assert found >= edges
    found, edges = stops(10_000, 1e-5)
    assert (len(found) < 40, len(found - edges) <= 2) == (True, True)


def test_a_straggler_is_split_only_when_a_worker_would_otherwise_idle():
    scheduler = Scheduler([Span(0, 100)], Policy(workers=2, plan=Plan()))
    slow = start(scheduler)
    statuses = {slow.task_id: TaskStatus(Call(5, 1, 1), 5.0, 0, 0)}
    assert scheduler.handle(Heartbeat(statuses, True)) == []
    while scheduler.wants_worker:
        quick = start(scheduler)
        scheduler.handle(TaskEnded(quick.task_id, quick.span.stop, 0.01))
    assert scheduler.handle(Heartbeat(statuses, False)) == []
    assert scheduler.handle(Heartbeat(statuses, True)) == [Interrupt(slow.task_id)]
    scheduler.handle(TaskEnded(slow.task_id, 5, 5.0))
    first, second = start(scheduler).span, start(scheduler).span
    assert (first.start, first.stop) == (5, second.start)


def test_an_eviction_blames_no_row_and_lowers_the_number_of_workers_for_a_while():
    scheduler = Scheduler([Span(0, 100)], Policy(workers=2, plan=Plan(), shard_size=1))
    first, second = start(scheduler), start(scheduler)
    scheduler.handle(Died(second.task_id, "evicted", "", None))
    assert (scheduler.wants_worker, scheduler.failures) == (False, [])
    scheduler.handle(TaskEnded(first.task_id, 1))
    again = start(scheduler)
    assert (again.span, scheduler.wants_worker) == (second.span, False)
    scheduler.handle(TaskEnded(again.task_id, 2))
    start(scheduler)
    assert scheduler.wants_worker


def test_calls_that_overlap_get_even_shares_and_an_idle_worker_asks_each_in_turn_for_half():
    scheduler = Scheduler([Span(0, 900)], Policy(3, Plan(on_error="defer"), has_shares=True))
    first, second, third = start(scheduler), start(scheduler), start(scheduler)
    assert [run.span for run in (first, second, third)] == [Span(0, 300), Span(300, 600), Span(600, 900)]
    assert scheduler.handle(RowsFailed(0, [Failure(3, "exception", "")])) == []
    scheduler.handle(TaskEnded(third.task_id, 900))
    statuses = {
        run.task_id: TaskStatus(Call(row, 8, 1), 1.0, 0, 0) for run, row in ((first, 200), (second, 310))
    }
    asked = [one for _ in range(2) for one in scheduler.handle(Heartbeat(statuses, True))]
    assert asked == [Tell(second.task_id, Split()), Tell(first.task_id, Split())]
    scheduler.handle(Shortened(second.task_id, 450))
    assert (scheduler.span_of(second.task_id), start(scheduler).span) == (Span(300, 450), Span(450, 600))


def test_a_death_among_calls_in_flight_halves_those_rows_alone_and_blames_none():
    scheduler = Scheduler([Span(0, 100)], Policy(1, Plan(), has_shares=True))
    scheduler.handle(Died(start(scheduler).task_id, "timeout", "", Call(40, 8, 1)))
    spans = []
    while scheduler.wants_worker:
        spans.append((run := start(scheduler)).span)
        scheduler.handle(TaskEnded(run.task_id, run.span.stop))
    assert (spans, scheduler.failures) == ([(0, 40), (40, 44), (44, 48), (48, 100)], [])
