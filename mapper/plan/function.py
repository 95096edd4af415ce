"""The user's function as a job needs it: hashed for its identity, and pickled for its workers."""

import secrets
import sys
from typing import Any

from mapper_workers.shipping.digest import Unhashable, digest
from mapper_workers.shipping.pack import Shipment, pack

from ..errors import FunctionError
from ..results.segments import digest_of
from ..stored import HASHED_AS
from ..warning import warn
from .signature import Payload, name_of

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"
UNHASHABLE = "unhashable: "
"""Starts the stand-in for a digest, which ends in a random part so that it matches no other."""


def why_unhashable(function_digest: str) -> str | None:
    is_stand_in = function_digest.startswith(UNHASHABLE)
    return function_digest.removeprefix(UNHASHABLE).rpartition(" #")[0] if is_stand_in else None


class Function:
    def __init__(self, payload: Payload, *, has_version: bool, needs_workers: bool) -> None:
        self.payload = payload
        self.name = name_of(payload.fn)
        self.digest = ""
        self.parts: dict[str, str] = {}
        self._needs_workers = needs_workers
        self._frozen: list[Shipment | None] = []
        if has_version:
            return
        try:
            found = digest(self._named_values(), HASHED_AS)
            self.digest, self.parts = digest_of([PYTHON, found.whole]), {**found.parts, "Python": PYTHON}
        except Unhashable as error:
            self.digest = f"{UNHASHABLE}{error} #{secrets.token_hex(16)}"

    def _named_values(self) -> dict[str, Any]:
        kwargs = {f"fn_kwargs[{name!r}]": value for name, value in self.payload.kwargs.items()}
        return {"fn": self.payload.fn, **kwargs}

    def freeze(self) -> None:
        """Pickle it now, for a job that starts later: by then the caller may have changed what it captures."""
        self._frozen = [self.shipment()]

    def shipment(self) -> Shipment | None:
        """None if it cannot be pickled, and no worker needs it."""
        if self._frozen:
            return self._frozen[0]
        shipment = None
        try:
            shipment = pack(tuple(self.payload))
        except Exception as error:
            if self._needs_workers:
                raise FunctionError(
                    f"{self.name} cannot be sent to a worker: {self._culprit() or error}. Create that object inside "
                    "the function, or in the __init__ of a class that you map; or use workers=0."
                ) from error
        if reason := why_unhashable(self.digest):
            warn(
                f"{self.name} cannot be fingerprinted ({reason}), so this job will not be found again to resume "
                "or reuse. Pass version='1' to stand in for the function."
            )
        if shipment and shipment.copies_generator and self._needs_workers:
            warn(
                f"{self.name} captures a random generator. Every worker starts from the same copy of it, and draws "
                "the same numbers. Create it inside the function, or use the global one with seed=."
            )
        return shipment

    def _culprit(self) -> str | None:
        try:
            digest(self._named_values(), HASHED_AS)
        except Unhashable as error:
            return str(error)
        return None
