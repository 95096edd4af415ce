"""The errors that callers can catch. Each says what happened, where, and what to do next."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

FailureKind = Literal["exception", "crash", "timeout", "memory"]
MAX_LISTED_NAMES = 12


@dataclass(frozen=True)
class Failure:
    """A row that the function could not finish. `row` is its index in the input."""

    row: int
    kind: FailureKind
    message: str
    traceback: str = ""


class Retry(Exception):
    """Raise it in a job's function to hold the whole job back for `after` seconds, and then try the row again.

    It uses up no `retries`. A row fails once its waits would pass ten minutes.
    """

    def __init__(self, after: float) -> None:
        try:
            self.after = float(after)
        except (TypeError, ValueError):
            self.after = -1.0
        if not self.after >= 0:
            raise OptionError(f"Retry(after={after!r}) is not valid: it should be a number of seconds.")
        super().__init__(self.after)

    def __str__(self) -> str:
        return f"after {self.after:g} s"


class MapperError(Exception):
    """The base of every error of this package."""


class MapError(MapperError):
    """Rows failed. `path` is the resumable job (a string for S3), and `__cause__` the function's own exception."""

    def __init__(self, message: str, path: Path | str, failures: Sequence[Failure] = ()) -> None:
        super().__init__(message)
        self.path = path
        self.failures = list(failures)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.path, self.failures), vars(self)


class SchemaError(MapperError):
    """Results cannot share a type, or a value cannot be stored."""


class InputError(MapperError):
    """An input is missing, cut short, unreadable, ambiguous, or changed during the job."""


class OutputError(MapperError):
    """The output holds another job or someone's files, cannot be written, or the disk is full."""


class CorruptDataError(MapperError):
    """A result is damaged, unfinished or of a newer format."""


class UnreachableError(InputError):
    """A store refused or did not answer, which may pass."""


class ChangedFileError(InputError):
    """A file that a value refers to cannot be had as it was."""


class MissingPackageError(InputError, ImportError):
    """An input needs a package that is not installed."""


class OptionError(MapperError, ValueError):
    """A setting or an argument is misspelt or impossible."""


class MissingColumnError(InputError, ValueError):
    """An argument names a column that the dataset lacks."""


class FunctionError(MapperError, TypeError):
    """The function cannot be called, or cannot be sent to a worker."""


class PoolClosedError(MapperError, RuntimeError):
    """A job was given to a closed pool, or its pool was closed under it."""


class Unmatched(MapperError):
    """A call of `datasets` might give something else on the pool. The message says why, and that library runs it."""


class NotTheRowsFault(BaseException):
    """Carries an error that ends a task past the handlers that would blame the row in hand."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def in_row_order(failures: Iterable[Failure]) -> list[Failure]:
    return sorted(failures, key=lambda failure: failure.row)


def suggest(name: object, known: Iterable[str]) -> str:
    """The sentence to follow "there is no X": the likely name, or else those there are."""
    names = list(known)
    import difflib  # Here, since every worker imports this module.

    if close := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(map(repr, names[:MAX_LISTED_NAMES])) + (", ..." if names[MAX_LISTED_NAMES:] else "")
    return f"Choose from {listed}." if names else "There are none."
