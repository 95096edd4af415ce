"""Which jobs can answer for each other, and which of their answers a `cache=False` has replaced."""

import contextlib
import inspect
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from mapper_workers.shipping.secrecy import is_secret

from ..compute.plan import SAVE_VERSION, Plan
from ..fs.interface import AnyPath
from ..results.answers import Book, books_of
from ..results.documents import Job
from ..results.needs import cache_entry_of
from ..results.segments import Segment, digest_of
from .definition import small_values
from .function import Function, why_unhashable

KEY_SCHEME = 1
"""To be raised with any change to keys, scopes or patterns."""
_IN_KEYS = ("batch_size", "remove_columns")
"""What these do to a call is in its key and its scope."""


def kin_of(job: Job, function: Function, plan: Plan) -> str:
    fingerprint = job.fingerprint
    if why_unhashable(fingerprint.function) or plan.version == SAVE_VERSION or plan.as_datasets:
        return ""
    options = {name: value for name, value in fingerprint.options.items() if name not in _IN_KEYS}
    known_as = fingerprint.function or _outline(function)
    return digest_of([KEY_SCHEME, known_as, options, fingerprint.declared.hex()])


def _outline(function: Function) -> object:
    """Steps over different inputs may all have `version="1"`, and must not answer for each other."""
    fn, arguments = function.payload.unwrapped()
    code = fn.__code__ if inspect.isfunction(fn) and fn.__name__ == "<lambda>" else None
    body = code and [code.co_code.hex(), code.co_names, small_values(dict(enumerate(code.co_consts)))]
    owner = getattr(fn, "__self__", fn)
    state = {} if inspect.isroutine(owner) or isinstance(owner, type) else getattr(owner, "__dict__", {})
    return [
        getattr(fn, "__qualname__", function.name),
        body,
        _plain_digests(arguments),
        _plain_digests(state),
    ]


class _PlainPickler(pickle.Pickler):
    """Passes over objects of other classes, which may be slow to pickle, or differ from run to run."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, PurePath | np.generic | np.ndarray):
            return str, (
                str(value) if isinstance(value, PurePath) else xxhash.xxh3_128_hexdigest(value.tobytes()),
            )
        return NotImplemented if value is str else (str, (type(value).__name__,))


def _plain_digests(values: Mapping[str, Any]) -> dict[str, str]:
    def digest(value: Any) -> str:
        hasher = xxhash.xxh3_128()
        pickler = _PlainPickler(SimpleNamespace(write=hasher.update), protocol=5)
        pickler.fast = True  # Which strings are one object is chance.
        with contextlib.suppress(ValueError, RecursionError):  # It contains itself.
            pickler.dump(sorted(value, key=repr) if isinstance(value, set | frozenset) else value)
        return hasher.hexdigest()

    return {name: digest(value) for name, value in values.items() if not is_secret(name)}


def book_of(job: Job, root: AnyPath, cache_dir: Path) -> Book:
    return Book.of(cache_dir, job.basis.kin, root, job.basis.started_ns, job.basis.is_afresh)


def taken_on_promise(_root: AnyPath, _job: Job, segments: Sequence[Segment]) -> tuple[str, set[Segment]]:
    return 'its rows were put together under reuse="rows"', {one for one in segments if one.on_promise}


def replaced_since(
    cache_dir: Path, root: AnyPath, job: Job, segments: Sequence[Segment]
) -> tuple[str, set[Segment]]:
    """The segments that may hold an answer which a later `cache=False` in the cache has given anew."""
    later = [
        book
        for book in books_of(cache_dir, job.basis.kin)
        if book.is_afresh and book.started_ns > job.basis.started_ns
        if (cover := book.cover()) and cache_entry_of(str(cover[0]))
    ]
    tokens = {token for book in later for token in _replaced_by(book, book_of(job, root, cache_dir))}
    return "a call with cache=False has given new answers", {one for one in segments if one.token in tokens}


def _replaced_by(afresh: Book, own: Book) -> Iterator[str]:
    pieces, reads = [np.empty(0, np.uint64)], set()
    for section in (section for _, page in afresh.pages() for section in page.sections):
        pieces.append(section.answers["key"][:, 0].copy())
        reads |= {pattern.scope.read for pattern in section.patterns}
    keys = np.sort(np.concatenate(pieces))
    for token, page in own.pages() if reads else ():
        for section in page.sections:
            is_firm = np.array([not pattern.drew for pattern in section.patterns])[section.answers["pattern"]]
            older = section.answers[is_firm & (section.answers["born"] < afresh.started_ns)]
            # Keys of other columns say nothing of each other. Matching will tell, and gives back what holds.
            is_unclear = len(reads | {pattern.scope.read for pattern in section.patterns}) > 1
            if len(older) and (is_unclear or is_among(older["key"][:, 0], keys).any()):
                yield token


def is_among(values: Any, ascending: Any) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.searchsorted(ascending, values) < np.searchsorted(
        ascending, values, side="right"
    )
    return found
