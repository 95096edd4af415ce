"""The user's function as a job needs it: hashed for its identity, and pickled for its workers."""

import secrets
import sys
from collections.abc import Sequence
from typing import Any

from mapper_workers.shipping.assignments import Script
from mapper_workers.shipping.digest import Digest, KnownArrays, Texts, Unhashable, digest
from mapper_workers.shipping.excerpts import excerpt_of_argument, excerpt_of_callable
from mapper_workers.shipping.pack import Shipment, pack

from ..errors import FunctionError, Unmatched
from ..results.segments import digest_of
from ..stored import HASHED_AS
from ..warning import warn
from .signature import Payload, name_of

FIRST_SCHEME, SCHEME = 1, 2
PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
UNHASHABLE = "unhashable: "
"""Starts the stand-in for a digest, which ends in a random part so that it matches no other."""


def why_unhashable(function_digest: str) -> str | None:
    is_stand_in = function_digest.startswith(UNHASHABLE)
    return function_digest.removeprefix(UNHASHABLE).rpartition(" #")[0] if is_stand_in else None


class Function:
    def __init__(
        self,
        payload: Payload,
        libraries: Sequence[str],
        *,
        has_version: bool,
        needs_workers: bool,
        is_strict: bool = False,
    ) -> None:
        """With `is_strict`, whatever a worker might do differently raises `Unmatched`, and does not only warn."""
        self.payload = payload
        self.name = name_of(payload.fn)
        self.texts = Texts(set(), [], [])
        self.packages: dict[str, str] = {}
        self.module_files: set[str] = set()
        self._also_uses = libraries
        self._is_strict = is_strict
        self._script = Script()
        self._has_version = has_version
        self._needs_workers = needs_workers
        self._frozen: list[Shipment | None] = []
        self._digests: dict[int, tuple[str, dict[str, str]]] = {}
        self._known_arrays: KnownArrays = {}
        self.digest_under(SCHEME)

    def digest_under(self, scheme: int) -> tuple[str, dict[str, str]]:
        """With the short digests of its parts."""
        if self._has_version:
            return "", {}
        if scheme not in self._digests:
            try:
                found = self._digest(scheme)
            except Unhashable as error:
                self._digests[scheme] = f"{UNHASHABLE}{error} #{secrets.token_hex(16)}", {}
            else:
                self._digests[scheme] = digest_of([PYTHON, found.whole]), {**found.parts, "Python": PYTHON}
                if scheme == SCHEME:
                    self.texts, self.packages, self.module_files = (
                        found.texts,
                        found.packages,
                        found.module_files,
                    )
        return self._digests[scheme]

    def _digest(self, scheme: int) -> Digest:
        fn, kwargs, setup = self.payload
        if scheme != FIRST_SCHEME:
            kwargs = {name: excerpt_of_argument(value, fn, name) for name, value in kwargs.items()}
            fn = excerpt_of_callable(fn)
        values = {"fn": fn, **self._named(kwargs), **({"setup": setup} if setup else {})}
        return digest(values, self._script, HASHED_AS, scheme, self._also_uses, self._known_arrays)

    @staticmethod
    def _named(kwargs: dict[str, Any]) -> dict[str, Any]:
        return {f"fn_kwargs[{name!r}]": value for name, value in kwargs.items()}

    def freeze(self) -> None:
        """Pickle it now, for a job that starts later: by then the caller may have changed what it captures."""
        self.digest_under(FIRST_SCHEME)
        if shipment := self.shipment():
            shipment.chunks.detach()
        self._frozen = [shipment]

    def shipment(self) -> Shipment | None:
        """None if it cannot be pickled, and no worker needs it."""
        if self._frozen:
            return self._frozen[0]
        shipment = None
        try:
            holders = self._named(self.payload.kwargs).items()
            shipment = pack(tuple(self.payload), self._script, holders, self._also_uses)
        except Exception as error:
            if self._needs_workers:
                finding = f"{self.name} cannot be sent to a worker: {self._culprit() or error}"
                if self._is_strict:
                    raise Unmatched(finding) from error
                raise FunctionError(
                    f"{finding}. Create that object inside the function, or in the __init__ of a class that you "
                    "map; or use workers=0."
                ) from error
        if reason := why_unhashable(self.digest_under(SCHEME)[0]):
            self._doubt(
                f"{self.name} cannot be fingerprinted ({reason}), so this job will not be found again to resume "
                "or reuse",
                "Pass version='1' to stand in for the function.",
            )
        if shipment and shipment.copies_generator and self._needs_workers:
            self._doubt(
                f"{self.name} captures a random generator",
                "Every worker starts from the same copy of it, and draws the same numbers. Create it inside the "
                "function, or use the global one with seed=.",
            )
        if shipment and shipment.left_behind and self._needs_workers:
            self._doubt(
                f"what the script sets with {', '.join(shipment.left_behind)} does not reach the workers",
                "If the function needs it, set it in a function that you pass as setup=.",
            )
        return shipment

    def _doubt(self, finding: str, advice: str) -> None:
        if self._is_strict:
            raise Unmatched(finding)
        warn(f"{finding}. {advice}")

    def _culprit(self) -> str | None:
        try:
            digest(
                {"fn": self.payload.fn, **self._named(self.payload.kwargs), "setup": self.payload.setup},
                self._script,
                HASHED_AS,
                SCHEME,
                (),
                self._known_arrays,
            )
        except Unhashable as error:
            return str(error)
        return None
