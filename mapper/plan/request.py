"""From the arguments of a call to its jobs. Nothing is started or written here."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..compute.keys import given_of
from ..compute.plan import Kind, Plan
from ..config import Config
from ..errors import OptionError
from ..fs.interface import AnyPath
from ..fs.paths import fs_of
from ..results.documents import Job
from ..results.segments import Given, Segment
from ..sources.restore import results_in
from ..sources.source import Source
from ..sources.views.columns import check_columns
from ..values.formats import NO_OPTIONS, TABLE_FORMATS, Format, FormatOptions
from ..warning import warn
from .fingerprint import identify
from .freshness import Freshness, Rule
from .function import FIRST_SCHEME, SCHEME, Function
from .kin import kin_of, replaced_since, taken_on_promise
from .options import checked_plan, keyword_arguments, output_folder
from .pacer import Pacer
from .signature import Payload, check_signature

Inputs = Mapping[str | None, tuple[Source, Format, FormatOptions]]
"""By split, or under None if the call has no splits."""


class Request(NamedTuple):
    plan: Plan
    job: Job
    function: Function
    source: Source
    output: AnyPath | None
    split: str | None
    freshness: Freshness
    result_options: FormatOptions
    kin: str
    given: Callable[[int, int, tuple[str, ...]], Given]
    """Of a range of the input's rows, in these columns."""
    pacer: Pacer
    """The splits of a call share it."""

    def job_under(self, scheme: int) -> Job:
        """The job as a release with this fingerprint scheme would have known it."""
        if scheme not in (FIRST_SCHEME, SCHEME):
            return self.job
        function, parts = self.function.digest_under(scheme)
        changes = {"scheme": scheme, "function": function, "parts": parts}
        return self.job.model_copy(update={"fingerprint": self.job.fingerprint.model_copy(update=changes)})

    def job_like(self, stored: Job) -> Job:
        """A stored job is judged by the scheme that it was stored under."""
        return self.job_under(stored.fingerprint.scheme)

    def is_same_as(self, stored: Job) -> bool:
        return stored.identity == self.job_like(stored).identity

    def has_rows_of(self, stored: Job, segments: Sequence[Segment]) -> bool:
        """Whether an earlier step, computed again, has given these segments the input that they had. Reads it."""
        old, new = stored.input, self.job.input
        return (
            bool(segments and results_in(new.source))
            and (old.rows, old.schema_digest) == (new.rows, new.schema_digest)
            and all(
                one.given and one.given == self.given(one.start, one.stop, one.given.columns)
                for one in segments
            )
        )

    def differs_in_name_only(self, stored: Job, segments: Sequence[Segment]) -> bool:
        job = self.job_like(stored)
        is_same_call = (stored.recipe, stored.fingerprint.declared) == (job.recipe, job.fingerprint.declared)
        is_another = stored.input.digest != job.input.digest
        return is_same_call and is_another and stored.grid == job.grid and self.has_rows_of(stored, segments)


def requests_for(
    kind: Kind,
    fn: Any,
    open_inputs: Callable[[], Inputs],
    arguments: Mapping[str, Any],
    config: Config,
    **settled: Any,
) -> list[Request]:
    """One request, or one for each split. A wrong call is refused before its input is opened, which may be slow.

    `settled` are fields of the plan that are no arguments.
    """
    plan = dataclasses.replace(checked_plan(kind, fn, arguments), **settled)
    payload = Payload(fn, keyword_arguments(arguments.get("fn_kwargs")), arguments.get("setup"))
    output = output_folder(arguments.get("output"))
    if plan.timeout is not None and not config.workers and not plan.overlaps:
        raise OptionError("timeout needs a worker process to kill, so it cannot be used with workers=0.")
    if output and config.workers and not fs_of(output).is_shared:
        raise OptionError(f"workers cannot write to {output}, which only this process sees. Use workers=0.")
    if output and output.suffix.lower() in (".parquet", ".pq"):
        warn(
            f"{output} will be a folder of Arrow files, as every result is. For Parquet, call to_parquet(path) on "
            "the dataset."
        )
    inputs = open_inputs()
    plans = {split: _fitted(plan, *one, arguments.get("format")) for split, one in inputs.items()}
    check_signature(payload, plan)
    libraries = [name for one in plans.values() for name in one.libraries]
    function = Function(
        payload,
        libraries,
        has_version=plan.version is not None,
        needs_workers=bool(config.workers),
        is_strict=bool(plan.as_datasets),
    )
    requests, pacer = [], Pacer(plan.rate_limit)
    for split, (source, _, shown) in inputs.items():
        _check_split(split)
        source.check()
        job = identify(function, source, plans[split])
        folder = output / split if output and split else output
        rules: list[Rule] = [] if plan.reuse == "rows" else [taken_on_promise]
        rules += [] if output else [functools.partial(replaced_since, config.cache_dir)]
        freshness = Freshness(plan.dependencies, os.getcwd(), rules)
        kin, given = kin_of(job, function, plans[split]), functools.partial(_given, source, plans[split])
        requests.append(
            Request(
                plans[split],
                job,
                function,
                source,
                folder,
                split,
                freshness,
                shown,
                kin,
                functools.cache(given),
                pacer,
            )
        )
    return requests


def _given(source: Source, plan: Plan, start: int, stop: int, columns: tuple[str, ...]) -> Given:
    return given_of(source.window(start, stop), columns, plan)


def _check_split(name: object) -> None:
    is_plain = (
        isinstance(name, str) and name[:1] not in ("", ".", "_") and os.sep not in name and name.isprintable()
    )
    if name is not None and not is_plain:
        raise OptionError(
            f"the split {name!r} cannot name a folder. Give splits plain names, such as 'train'."
        )


def _fitted(
    plan: Plan, source: Source, own_format: Format, options: FormatOptions, given_format: Format | None
) -> Plan:
    format = given_format or own_format
    if format in TABLE_FORMATS and not plan.batched:
        raise OptionError(f"the format {format!r} gives the function a table, so it needs batched=True.")
    check_columns(plan.input_columns or (), source.schema, "input_columns")
    check_columns(plan.remove_columns or (), source.schema, "remove_columns")
    dtype, hidden, plain = NO_OPTIONS if given_format else options
    hidden = () if plan.input_columns else hidden
    return dataclasses.replace(
        plan,
        format=format,
        result_format=own_format,
        format_dtype=dtype,
        hidden_columns=hidden,
        plain_columns=plain,
    )
