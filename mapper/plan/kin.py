"""Which jobs can answer for each other, and which of their answers a `cache=False` has replaced."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compute.plan import SAVE_VERSION, Plan
from ..fs.interface import AnyPath
from ..results.answers import Book, books_of
from ..results.documents import Job
from ..results.needs import cache_entry_of
from ..results.segments import digest_of
from .definition import small_values
from .function import Function, why_unhashable

KEY_SCHEME = 1
"""To be raised with any change to keys, scopes or patterns."""
_IN_KEYS = ("batch_size", "remove_columns")
"""What these do to a call is in its key and its scope."""


def kin_of(job: Job, function: Function, plan: Plan) -> str:
    fingerprint = job.fingerprint
    if why_unhashable(fingerprint.function) or plan.version == SAVE_VERSION:
        return ""
    options = {name: value for name, value in fingerprint.options.items() if name not in _IN_KEYS}
    known_as = fingerprint.function or _outline(function)
    return digest_of([KEY_SCHEME, known_as, options, fingerprint.declared.hex()])


def _outline(function: Function) -> object:
    """Steps over different inputs may all have `version="1"`, and must not answer for each other."""
    fn, arguments = function.payload.unwrapped()
    code = fn.__code__ if inspect.isfunction(fn) and fn.__name__ == "<lambda>" else None
    body = code and [code.co_code.hex(), code.co_names, small_values(dict(enumerate(code.co_consts)))]
    return [getattr(fn, "__qualname__", function.name), body, small_values(arguments)]


def book_of(job: Job, root: AnyPath, cache_dir: Path) -> Book:
    return Book.of(cache_dir, job.basis.kin, root, job.basis.started_ns, job.basis.is_afresh)


def replaced_tokens(cache_dir: Path, root: AnyPath, job: Job) -> set[str]:
    """Of the job's segments that hold an answer which a later `cache=False` in the cache has given anew."""
    later = [
        book
        for book in books_of(cache_dir, job.basis.kin)
        if book.is_afresh and book.started_ns > job.basis.started_ns
        if (cover := book.cover()) and cache_entry_of(str(cover[0]))
    ]
    replaced = set()
    for book in later:
        pieces = [section.answers["key"][:, 0] for _, page in book.pages() for section in page.sections]
        keys = np.sort(np.concatenate(pieces)) if pieces else None
        for token, page in book_of(job, root, cache_dir).pages() if pieces else ():
            for answers in (section.answers for section in page.sections):
                if is_among(answers["key"][answers["born"] < book.started_ns, 0], keys).any():
                    replaced.add(token)
    return replaced


def is_among(values: Any, ascending: Any) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.searchsorted(ascending, values) < np.searchsorted(
        ascending, values, side="right"
    )
    return found
