"""Annotations as values. From Python 3.14 they are code, run on demand, which holds on to its whole scope."""

import sys
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    FORWARD_REFERENCE: Any = annotationlib.ForwardRef

    SIGNATURE_OPTIONS = {"annotation_format": annotationlib.Format.FORWARDREF}

    def annotations_of(owner: Any) -> dict[str, Any]:
        """A name that is not defined, such as one imported only for a type checker, stays a reference."""
        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
else:
    FORWARD_REFERENCE: Any = None
    SIGNATURE_OPTIONS: dict[str, Any] = {}

    def annotations_of(owner: Any) -> dict[str, Any]:
        return dict(owner.__annotations__)


_MACHINERY = ("__annotate_func__", "__annotations_cache__", "__classdictcell__")


def with_plain_annotations(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """A class's attributes as earlier Pythons have them."""
    plain = {name: value for name, value in attributes.items() if name not in _MACHINERY}
    if vars(cls).get("__annotate_func__") or vars(cls).get("__annotations_cache__"):
        plain["__annotations__"] = annotations_of(cls)
    return plain
