"""A job's identity, and words for how two jobs differ."""

from ..compute.plan import Plan, Role
from ..results.documents import Fingerprint, Input, Job
from ..results.segments import digest_of
from ..sources.restore import files_end_to_end, without_locations
from ..sources.source import Source
from ..values.batches import size_of
from ..values.embedding import outside_bytes
from ..values.features import has_feature
from ..values.kinds import FLOAT, contains, kind_of, schema_from_bytes
from ..values.metadata import features_of, tagged_fields
from .function import SCHEME, Function, why_unhashable

DEFAULT_BATCH_ROWS = 1000
MAX_BATCH_BYTES = 32 << 20
MAX_NAMED_CHANGES = 6


def identify(function: Function, source: Source, plan: Plan) -> Job:
    description = source.describe()
    function_digest, parts = function.digest_under(SCHEME)
    return Job(
        name=function.name,
        fingerprint=Fingerprint(
            scheme=SCHEME,
            function=function_digest,
            options=plan.chosen(Role.VALUES, Role.POSITION),
            declared=plan.declared,
            parts=parts,
        ),
        input=Input(
            rows=source.rows,
            digest=digest_of(without_locations(description)),
            schema_digest=digest_of(
                [source.schema.to_string(show_schema_metadata=False), features_of(source.schema)]
            ),
            source=description,
        ),
        grid=_grid(source, plan),
    )


def _grid(source: Source, plan: Plan) -> int:
    if not plan.batched or plan.feed == "any_rows":
        return 1
    if plan.batch_size != "auto":
        return plan.batch_size
    rows = size = 0
    for batch in source.batches(0, min(source.rows, DEFAULT_BATCH_ROWS)):
        rows += batch.num_rows
        size += size_of(batch) - size_of(batch[:0]) + int(outside_bytes(batch).sum())
        if size > MAX_BATCH_BYTES:
            break
    # The first rows see through compression; the whole sees large rows that come later.
    row_bytes = max(size / max(rows, 1), source.size / max(source.rows, 1), 1)
    fitting = int(MAX_BATCH_BYTES / row_bytes)
    # A power of two, so that small differences in how the input is stored give the same batches.
    return DEFAULT_BATCH_ROWS if fitting >= DEFAULT_BATCH_ROWS else 1 << max(fitting.bit_length() - 1, 0)


def can_adopt(old: Job, new: Job) -> bool:
    """Whether `new` only declares types, so that shards of `old` serve it once converted exactly."""
    if (old.recipe, old.input.digest) != (new.recipe, new.input.digest):
        return False
    before, after = (schema_from_bytes(job.fingerprint.declared) for job in (old, new))
    if old.identity != new.identity and any(
        has_feature(field) for one in (before, after) for field in tagged_fields(one).values()
    ):
        return False  # A feature decides how values are taken, and not only how they are stored.
    declared = {field.name: field for field in after}
    return all(
        # Under a declared float the stored values may have been rounded.
        field.name in declared
        and (
            field.type == declared[field.name].type
            or not contains(field.type, lambda one: kind_of(one) == FLOAT)
        )
        for field in before
    )


def differences(old: Job, new: Job) -> list[str]:
    before, after = old.fingerprint, new.fingerprint
    found = []
    if before.scheme != after.scheme:
        found.append("it was fingerprinted by another version of arrow-mapper")
    elif before.function != after.function and before.function and after.function:
        found.append("the function differs" + _changed_parts(old, new))
    for name in sorted(before.options.keys() | after.options.keys()):
        was, now = (one.options.get(name, getattr(Plan, name, None)) for one in (before, after))
        if was != now and name == "as_datasets":
            found.append("the features, the format or the options for `datasets` differ")
        elif was != now:
            found.append(f"{name} was {was!r} and is now {now!r}")
    if before.declared != after.declared:
        found.append("schema= differs")
    if old.input.digest != new.input.digest:
        found.append("the input differs" + _changed_input(old.input, new.input))
    return found


def _changed_parts(old: Job, new: Job) -> str:
    if reason := why_unhashable(new.fingerprint.function) or why_unhashable(old.fingerprint.function):
        return f", as far as can be told: {reason}"
    before, after = old.fingerprint.parts, new.fingerprint.parts
    changed = [name for name in {**after, **before} if name != "fn" and before.get(name) != after.get(name)]
    named = ", ".join(changed[:MAX_NAMED_CHANGES])
    return f" (changed: {named})" if changed else " (in its own code or state)"


def _changed_input(old: Input, new: Input) -> str:
    before, after = ({file["path"]: file for file in files_end_to_end(one.source)} for one in (old, new))
    for path in {**after, **before} if before and after else ():
        if before.get(path) != after.get(path):
            return f" ({path} {'is new' if path not in before else 'is gone' if path not in after else 'has changed'})"
    return f" ({old.rows:,} rows then, {new.rows:,} now)" if old.rows != new.rows else ""
