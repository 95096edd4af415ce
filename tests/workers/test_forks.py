"""What a worker shares with its own forks counts once towards its limit."""

import os
import sys
import time

import numpy as np
import pytest
from helpers import numbers, wait_until

import mapper
from mapper_workers import family, watchdog

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is shared")
MB = 10**6


def with_three_forks(size, in_fork, finish):
    """A function that makes a model, and forks as a DataLoader does."""

    def fn(row):
        model, forks = np.ones(size, np.uint8), []
        for _ in range(3):
            if not (pid := os.fork()):
                in_fork(model)
                time.sleep(60)
                os._exit(0)
            forks.append(pid)
        finish(forks)

    return fn


@pytest.fixture
def walks(calls, monkeypatch):
    """Logs each walk over a worker's pages, and the number of its processes at each look."""
    look, walk = family.Family.look, family.Family.walk
    monkeypatch.setattr(watchdog, "DESCENDANT_SEARCH_SECONDS", 0.1)
    monkeypatch.setattr(family, "TRUSTED_SECONDS", 60)
    monkeypatch.setattr(
        family.Family, "look", lambda self: calls.add(1 + len(self.descendants)) or look(self)
    )
    monkeypatch.setattr(family.Family, "walk", lambda self: calls.add("walk") or walk(self))
    return calls


def test_pages_shared_with_forks_count_once_and_are_seldom_walked(make_pool, walks):
    def finish(forks):
        wait_until(lambda: walks.seen().count(4) >= 10)
        for pid in forks:
            os.kill(pid, 9)

    make_pool(memory_limit="600MB").map(with_three_forks(200 * MB, len, finish), numbers(1), version="1")
    assert 1 <= walks.seen().count("walk") <= 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["write", "add"])
def test_what_forks_write_or_add_counts(make_pool, walks, change):
    def in_fork(model, kept=[]):  # noqa: B006
        wait_until(lambda: "walk" in walks.seen())
        model.fill(2) if change == "write" else kept.append(model.copy())

    fn = with_three_forks(60 * MB, in_fork, lambda _: time.sleep(30))
    with pytest.raises(mapper.MapError, match="over memory_limit"):
        make_pool(memory_limit="220MB").map(fn, numbers(1))
