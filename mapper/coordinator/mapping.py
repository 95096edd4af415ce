"""One pass over the rows that a job still lacks: find what other jobs can lend, and call the function on the rest."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Mapping, Sequence

from ..compute.destination import Destination
from ..compute.segment import Terms
from ..plan.freshness import Freshness, variable_digest
from ..plan.matches import Matches
from ..plan.matching import Matcher
from ..plan.pacer import Pacer
from ..plan.salvage import file_edges
from ..results.answers import Book
from ..results.records import Interval, clusters, range_of
from ..sources.restore import results_in
from .crew import Crew
from .joins import EarlyJoins, Fences
from .map_stage import MapStage
from .rewriter import Rewriter
from .scheduler import FEW_FILE_EDGES, Policy, Span

AUTO_SHARD_SECONDS = 20.0
AUTO_SHARD_BYTES = 256 << 20
AUTO_LAYER_ROWS = 1 << 20
"""A layer may take no bytes at all, but its worker holds numbers for each row."""
AUTO_PAGE_CALLS = 1 << 16
"""The caller of a later job holds one page at a time."""
KEEP_SECONDS = 1.0
PIECES_A_SECOND = 64
"""The most that workers hand in unasked, since each costs the coordinator a commit and a share of a join."""


@dataclasses.dataclass
class MapPass:
    crew: Crew
    destination: Destination
    book: Book
    freshness: Freshness
    pacer: Pacer
    rewriter: Rewriter
    sample: Sequence[Interval] = ()
    """In a trial, the only calls to make."""

    def __post_init__(self) -> None:
        crew = self.crew
        self._plan, self._ledger, self._source, self._job = (
            crew.plan,
            crew.ledger,
            crew.source,
            crew.stored.job,
        )
        size, grid = crew.runtime.config.shard_size, self._plan.grid
        edges = file_edges(self._job)
        self.fences = Fences(
            grid if self._plan.is_trial else None if size == "auto" else size + -size % grid,
            () if self._plan.is_paid and len(edges) > FEW_FILE_EDGES else edges,
        )

    def gaps(self) -> list[Interval]:
        wanted = self.sample or [(0, self._source.rows)]
        return [gap for rows in wanted for gap in self._ledger.gaps(*rows)]

    def matches(self) -> Matches | None:
        if not (self._plan.cache and self._plan.reuse and (gaps := self.gaps())):
            return None
        return Matcher(
            self._source,
            self._job,
            self._plan,
            self.book,
            self._ledger.segments,
            gaps,
            self.crew.runtime.config.cache_dir,
            self.freshness,
            functools.partial(self.crew.do, "looking for rows to reuse"),
        ).matches()

    def run(self, matches: Matches | None) -> MapStage:
        """Where calls overlap, the loans are taken first, so that a worker has calls to make all the time."""
        if not self._plan.overlaps:
            return self._run_stage(*self._policy_in_order(matches), matches)
        if matches:
            self._run_stage(*self._policy_in_order(matches), matches)
        return self._run_stage(*self._policy_of_shares(), None)

    def _run_stage(self, spans: list[Span], policy: Policy, matches: Matches | None) -> MapStage:
        with contextlib.closing(
            EarlyJoins(self._ledger, self.book, self.fences, self.rewriter.join_task)
        ) as joins:
            stage = MapStage(
                self._source,
                spans,
                policy,
                self._ledger,
                self.destination,
                self._note_variables,
                self._terms(policy),
                matches,
                self.book,
                self.pacer,
                joins,
                self.fences.edges,
                self._outside_sample(),
            )
            self.crew.run(stage)
        for segment in self._ledger.segments if stage.is_promise_broken else ():
            if segment.on_promise:
                self._ledger.drop(segment)  # The next pass runs its rows.
        return stage

    def _outside_sample(self) -> list[Interval]:
        ends = [0, *(row for rows in self.sample for row in rows), self._source.rows] if self.sample else []
        return list(zip(ends[::2], ends[1::2], strict=True))

    def _policy_of_shares(self) -> tuple[list[Span], Policy]:
        gaps, grid = self.gaps(), self._plan.grid
        calls = sum(-(-(stop - start) // grid) for start, stop in gaps)
        workers = max(min(self.crew.runtime.backend.workers, self._plan.lanes, calls), 1)
        spans = [self._on_grid(gaps[0][0], gaps[-1][1])] if gaps else []
        return spans, Policy(workers, self._plan, has_shares=True)

    def _policy_in_order(self, matches: Matches | None) -> tuple[list[Span], Policy]:
        """The gaps among the pieces of one segment go to one task."""
        plan, source, size = self._plan, self._source, self.crew.runtime.config.shard_size
        cuts = sorted({row for cluster in clusters(self._ledger.records) for row in range_of(cluster)})
        fences, spans = Fences(plan.grid if plan.is_trial else None, cuts), list[Span]()
        for start, stop in self.gaps():
            for low, high in fences.cut(start, stop):
                is_same = spans and not fences.are_between(spans[-1].start, low)
                spans.append(self._on_grid(spans.pop().start if is_same else low, high))
        if matches and plan.overlaps:
            spans = [span for span in spans if matches.rows_answered(*span)]
        edges = (
            matches.edges(plan.grid, 0 if plan.is_layered else source.size / source.rows) if matches else []
        )
        shard_size = None if size == "auto" else size
        return spans, Policy(self.crew.runtime.backend.workers, plan, shard_size, edges, self.fences.edges)

    def _on_grid(self, start: int, stop: int) -> Span:
        grid = self._plan.grid
        return Span(start - start % grid, min(stop + -stop % grid, self._source.rows))

    def _terms(self, policy: Policy) -> Terms:
        plan = self._plan
        terms = Terms(
            shard_rows=self.fences.shard_rows,
            keep_seconds=KEEP_SECONDS * (1 if plan.is_paid else max(policy.workers / PIECES_A_SECOND, 1)),
            has_split_batches=plan.batched and any(one.on_promise for one in self._ledger.segments),
            born_ns=time.time_ns() if self._job.basis.kin else None,
            input_rows=self._source.rows,
            hashes_input=bool(results_in(self._job.input.source)),
        )
        if policy.shard_size is not None:
            return terms
        rows = AUTO_LAYER_ROWS if plan.is_layered else float("inf")
        return terms._replace(
            max_seconds=AUTO_SHARD_SECONDS,
            max_bytes=AUTO_SHARD_BYTES,
            max_rows=rows,
            max_noted=AUTO_PAGE_CALLS,
        )

    def _note_variables(self, seen: Mapping[str, str | None]) -> tuple[tuple[str, str], ...]:
        if self.crew.runtime.backend.is_remote:
            for name in (name for name, value in seen.items() if value != os.environ.get(name)):
                self.crew.replayer.warn(
                    f"the function reads the variable {name}, which differs between a node and the caller. The "
                    "result is filed under the caller's value. Read it outside the function to use that one."
                )
            seen = {name: os.environ.get(name) for name in seen}
        return tuple((name, variable_digest(name, value)) for name, value in sorted(seen.items()))
