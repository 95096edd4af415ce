"""Check a call's arguments, once, against their declarations in `Options`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, get_type_hints

from pydantic import ValidationError, create_model

from .. import validation
from ..compute.plan import Kind, Options, Plan, Role
from ..errors import FunctionError, OptionError, suggest
from ..fs.interface import AnyPath
from ..fs.paths import absolute, writable_path
from ..results.documents import Job, StoredJob
from ..validation import option_error
from ..values.declared import declared_schema
from ..values.formats import checked_format
from ..values.kinds import schema_to_bytes
from .signature import is_async

_ARGUMENTS = {one.name: one.metadata for one in dataclasses.fields(Options)}
# To `datasets`, batch_size=None means one batch of everything: it must be refused, not read as "auto".
_NONE_IS_NOT_DEFAULT = ("max_errors", "batch_size")
_types = get_type_hints(Plan, localns=vars(validation), include_extras=True)
_fields: dict[str, Any] = {
    one.name: (_types[one.name], one.default)
    for one in dataclasses.fields(Plan)
    if one.metadata["role"] is not Role.PARSED
}
_Checked = create_model("Checked", **_fields)


def _validated(values: Mapping[str, Any]) -> Plan:
    try:
        return Plan(**dict(_Checked(**values)))
    except ValidationError as error:
        raise option_error(error, "argument", _ARGUMENTS) from None


def checked_plan(kind: Kind, fn: Any, arguments: Mapping[str, Any]) -> Plan:
    """All but what depends on the input."""
    known = [name for name, declaration in _ARGUMENTS.items() if kind in declaration["kinds"]]
    for name in arguments.keys() - known:
        raise FunctionError(f"{kind} has no argument {name!r}. {suggest(name, known)}")
    if not callable(fn):
        raise FunctionError(
            f"the function comes first, then the dataset, but the first argument is a {type(fn).__name__}."
        )
    given = {
        name: value for name, value in arguments.items() if value is not None or name in _NONE_IS_NOT_DEFAULT
    }
    plan = _validated(
        {
            "batched": kind == "reduce",
            **given,
            "kind": kind,
            "is_async": is_async(fn),
            "stands_alone": "output" in given,
            "is_layered": "output" not in given,
            "format": checked_format(given.get("format")),
            "declared": schema_to_bytes(declared_schema(given.get("schema"))),
        }
    )
    if plan.is_async and plan.threads:
        raise OptionError("threads is for a plain `def`. For an `async def`, pass concurrency= instead.")
    if plan.overlaps and plan.seed is not None:
        raise OptionError(
            f"seed cannot be used with {'threads' if plan.threads else 'an `async def`'}, whose calls draw from "
            "one stream in any order. Seed a generator of your own from the row's index, with with_indices=True."
        )
    if plan.if_changed == "keep" and not plan.cache:
        raise OptionError("if_changed='keep' keeps finished rows and cache=False drops them: choose one.")
    if plan.if_changed == "keep" and "output" not in given:
        raise OptionError("if_changed='keep' needs the job whose rows to keep: pass output=error.path.")
    return plan if plan.batched else dataclasses.replace(plan, batch_size="auto")


def stored_plan(stored: StoredJob) -> Plan:
    fingerprint = stored.job.fingerprint
    return _validated({**fingerprint.options, **stored.settings, "declared": fingerprint.declared})


def plan_of(job: Job) -> Plan:
    """Only what decides its rows."""
    return _validated({**job.fingerprint.options, "declared": job.fingerprint.declared})


def output_folder(output: Any) -> AnyPath | None:
    if output is None:
        return None
    if not isinstance(output, str | os.PathLike):
        raise OptionError(f"output={output!r} is not valid: it should be a folder's path or address.")
    try:
        return absolute(writable_path(output))
    except OptionError as error:
        raise OptionError(f"output is not valid: {error}") from None


def keyword_arguments(fn_kwargs: Any) -> dict[str, Any]:
    if fn_kwargs is None or (
        isinstance(fn_kwargs, Mapping) and all(isinstance(key, str) for key in fn_kwargs)
    ):
        return dict(fn_kwargs or {})
    raise OptionError(f"fn_kwargs must be a dict of keyword arguments, not {type(fn_kwargs).__name__}.")
