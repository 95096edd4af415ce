"""What a job says when rows have failed: where, why, what is kept, and how to go on."""

import re

from ..compute.plan import Plan
from ..errors import Failure, MapError
from ..fs.interface import AnyPath
from ..fs.paths import for_user
from ..messages import count_text, printable
from ..results.documents import Job

_ADVICE = {
    "memory": "Raise memory_limit, lower batch_size, or pass on_error='skip'.",
    "timeout": "Raise timeout, or pass on_error='skip'.",
    "crash": "It did so on three tries. Pass on_error='skip' to leave such rows out.",
}


def map_error(
    failures: list[Failure],
    job: Job,
    plan: Plan,
    root: AnyPath,
    done: int,
    *,
    has_too_many: bool,
    has_workers: bool,
) -> MapError:
    first = failures[0]
    is_whole_batch = plan.batched and plan.on_error != "skip"
    where = f"{'in the batch that starts ' if is_whole_batch else ''}at row {first.row}"
    lines = [f"{job.name} failed {where}: {printable(first.message)}"]
    if first.kind in ("crash", "timeout") and first.traceback:
        lines.append(first.traceback.rstrip())
    if len(failures) > 1:
        limit = f", more than max_errors={plan.max_errors}" if has_too_many else ""
        lines.append(f"In all there were {count_text(len(failures), 'failure')}{limit}: see error.failures.")
    if advice := _ADVICE.get(first.kind):
        lines.append(advice)
    elif re.search(r"\b429\b|RateLimit", first.message) and not (plan.retries or plan.rate_limit):
        lines.append(
            'The service limits its rate. Pass rate_limit="10/s" or retries=, and Retry-After is obeyed too.'
        )
    elif has_workers and not first.message.startswith("WaitedTooLong"):
        lines.append(
            "If a plain loop does not fail, it has state that a worker lacks, such as a plugin that the script "
            "registered. Make that state in a function, and pass it as setup=."
        )
    again = "the same call" if plan.cache else "the call without cache=False"
    lines.append(f"{done:,} of {job.input.rows:,} rows are kept in {root}; {again} goes on from there.")
    if done:
        lines.append(
            "To keep them after fixing the function: "
            f"pool.{plan.kind}(fn, {'combine, ' * (plan.kind == 'reduce')}dataset, "
            f'output={str(root)!r}, if_changed="keep")'
        )
    return MapError("\n".join(lines), for_user(root), failures)
