"""Run a task whose calls overlap, and hand in their answers every second, in whatever order they came."""

import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent import futures

from mapper_workers.protocol import STOP_WANTED

from ..errors import NotTheRowsFault, SchemaError
from .by_batch import BatchRunner
from .by_row import RowRunner
from .closing import Closer, Delivery
from .overlap import MAX_HELD_BYTES, Overlap
from .segment import OpenSegment
from .share import Answer, Share, Unit

TICK_SECONDS = 0.02


def run_overlapped(
    units: Iterator[Sequence[Unit]],
    share: Share,
    segment: OpenSegment,
    closer: Closer,
    runner: RowRunner | BatchRunner,
) -> None:
    overlap, context = Overlap(units, share, segment), segment.context
    keeper, is_over = _Keeper(segment, closer, runner), threading.Event()

    def listen() -> None:
        while not is_over.is_set():
            for note in context.hear(TICK_SECONDS):
                overlap.hear(note)

    # On a thread of its own, or calls would miss their turns while answers are written.
    listener = threading.Thread(target=listen, name="mapper-listener", daemon=True)
    running, kept_at, has_answers = overlap.start(), time.monotonic(), False
    listener.start()
    try:
        while not is_over.is_set():
            if futures.wait([running], TICK_SECONDS).done:
                is_over.set()
            is_due = time.monotonic() - kept_at >= segment.terms.keep_seconds
            if is_due or is_over.is_set() or overlap.is_halted or overlap.held_bytes > MAX_HELD_BYTES / 2:
                kept_at, began_at = time.monotonic(), overlap.began_at
                has_answers |= overlap.pass_answers(keeper.keep) > 0
                closer.forget_reads(before=began_at)
            # Memory is first looked at once a model that loads on first use has done so.
            if context.should_stop() if has_answers else context.cell[STOP_WANTED]:
                overlap.wind_down()
        running.result()
    finally:
        is_over.set()
        overlap.cancel()
        listener.join()
    error = overlap.error.error if isinstance(overlap.error, NotTheRowsFault) else overlap.error
    if isinstance(error, SchemaError):
        context.say(Delivery(schema_error=SchemaError(str(error))))
    elif error:
        raise error


class _Keeper:
    def __init__(self, segment: OpenSegment, closer: Closer, runner: RowRunner | BatchRunner) -> None:
        self._segment, self._closer, self._runner = segment, closer, runner

    def keep(self, answers: list[Answer]) -> None:
        if answers:
            self._closer.note_reads(len(answers))
        answers.sort(key=lambda answer: answer.row)
        for _, block in itertools.groupby(answers, lambda answer: answer.block):
            self._hand_in(list(block))

    def _hand_in(self, answers: list[Answer]) -> None:
        segment, closer = self._segment, self._closer
        began_at, seconds = min(one.began_at for one in answers), [one.seconds for one in answers]
        # A row that failed for good is no part of the segment.
        is_skipped, grid = segment.plan.on_error == "skip", segment.plan.grid
        first = next((one for one in answers if is_skipped or not one.settled.failed), answers[0])
        closer.begin(first.row - first.row % grid)
        segment.count_calls(len(answers), began_at, sum(seconds))
        try:
            self._runner.keep([one.settled for one in answers])
        except SchemaError as conflict:
            # They are paid for, and will serve once `schema=` has settled it. Apart, they do not conflict.
            closer.discard()
            for half in (answers[: len(answers) // 2], answers[len(answers) // 2 :]) if answers[1:] else ():
                self._hand_in(half)
            segment.context.say(Delivery(schema_error=SchemaError(str(conflict))))
            return
        delivery = closer.close(segment.dealt_with(), began_at=began_at, is_cold=answers[0].is_cold)
        segment.context.say(delivery._replace(is_piece=True, call_seconds=max(seconds)))
