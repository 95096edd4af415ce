"""Whether the features of an input column are still true of it, once a function has put values in it."""

import pyarrow as pa

from .facts import INPUT, TYPED, Bound, Facts, Form
from .features import UNLABELLED, Audio, ClassLabel, Image, has_feature, own_feature
from .kinds import ARRAY, LABELS_TAG, LIST, inner_fields, kind_of, with_fields

_ANY = Facts({Form(ARRAY, TYPED): 0}, lowest=Bound(UNLABELLED - 1, 0))


def still_holds(field: pa.Field, facts: Facts) -> bool:
    if all(form.origin == INPUT for form in facts.forms):
        return True
    match own_feature(field):
        case ClassLabel(names):
            bounds = filter(None, (facts.lowest, facts.highest))
            return all(UNLABELLED <= bound.value < len(names) for bound in bounds)
        case Image() | Audio():
            return not facts.misfits
    if kind_of(field.type) == LIST and any(form.kind == ARRAY for form in facts.forms):
        return not has_feature(field)  # No fact tells what the arrays held.
    return all(still_holds(child, _facts_of(child, field, facts)) for child in inner_fields(field.type))


def without_false_labels(field: pa.Field, facts: Facts) -> pa.Field:
    if still_holds(field, facts):
        return field
    metadata = {key: value for key, value in (field.metadata or {}).items() if key != LABELS_TAG}
    bare = pa.field(field.name, field.type, field.nullable, metadata or None)
    is_unknown = any(form.kind == ARRAY for form in facts.forms)
    return with_fields(
        bare,
        lambda child: without_false_labels(child, _ANY if is_unknown else _facts_of(child, field, facts)),
    )


def _facts_of(child: pa.Field, parent: pa.Field, facts: Facts) -> Facts:
    return (facts.item if kind_of(parent.type) == LIST else facts.fields.get(child.name)) or Facts()
