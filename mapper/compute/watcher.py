"""See which files and variables the function reads, through Python's audit events and `os.environ`."""

import contextlib
import functools
import os
import shlex
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from mapper_workers.protocol import BETWEEN_CALLS, POSITION
from mapper_workers.shipping.origins import is_users_file

from ..fs.marks import ABSENT, Likeness, Mark, likeness, listing_of, mark_of, pinned_mark_of
from ..results.reads import Reads
from .compiled_readers import CompiledReaders
from .relevance import CODE_SUFFIXES, MODEL_DESCRIPTIONS, is_irrelevant, model_files
from .stack import Party, opener_at

MAX_KEPT_FILES_A_SITE = 256
_FOR_THE_USER = (Party.USER, Party.PYTHON)
_MEDIA_SITES = (Party.MEDIA_READER, Party.REFERENCE_READER)
_WRITE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND

_watchers: list["Watcher"] = []
_opening = threading.Lock()
_thread = threading.local()
_compiled_readers = CompiledReaders(lambda *event: _tell(Watcher._open, *event))


class _Files:
    """What was opened for one segment, or before the first."""

    def __init__(self) -> None:
        self.read: dict[object, tuple[Mark, int]] = {}
        """Each version of each file, with the first row that read it."""
        self.read_or_written: dict[str, tuple[Mark, int]] = {}
        self.written: set[str] = set()
        self.opens: Counter[object] = Counter()

    def reads(self, reached: float, kept: list[Mark], working_folder: str) -> Reads:
        for path, (mark, _) in list(self.read_or_written.items()):
            # SQLite may not have moved its writes into the file yet.
            has_log = os.path.exists(log := f"{path}-wal") and os.path.getsize(log) > 0
            if has_log or likeness(mark, path) is Likeness.CHANGED:
                self.written.add(path)
        present = [entry for entry in list(self.read_or_written.values()) if entry[0].size != ABSENT]
        marks = [mark for mark, row in [*self.read.values(), *present] if row < reached]
        written = sorted(filter(os.path.exists, list(self.written)))  # Without temporary files.
        return Reads.of(list(dict.fromkeys([*kept, *marks])), written, working_folder)


class Watcher:
    """Sees every thread of the process. An audit hook cannot be removed, but is idle once all are closed."""

    def __init__(self, hashed_modules: Collection[str]) -> None:
        self.cell: memoryview | None = None
        self.variables: dict[str, str | None] = {}
        """With their values from before the function could set any."""
        self._hashed_modules = hashed_modules
        self._working_folder = os.getcwd()
        self._environment = dict(os.environ)
        self._listed: set[str] = set()
        self._inherited: dict[object, int] = {}
        self._at_start = self._files = _Files()
        self._kept: dict[object, dict[object, Mark]] = {}
        """By site, what a function may have kept in memory: it then decides later rows without being opened."""
        _install()
        with _opening:
            if not _watchers:
                _compiled_readers.turn_on()
            _watchers.append(self)

    def close(self) -> None:
        with _opening:
            _watchers.remove(self)
            if not _watchers:
                _compiled_readers.turn_off()

    def begin(self, cell: memoryview) -> None:
        """Forget what the calls so far have read, except for what they may have kept."""
        self.cell, self._files = cell, _Files()
        self._inherited = {site: len(marks) for site, marks in list(self._kept.items())}

    def records(self, reached: float, calls: int, begins_again: bool) -> tuple[Reads, Reads]:
        """What the worker's start depends on, and what the rows before `reached` do. Calls may be under way."""
        files, inherited = self._files, self._inherited
        if begins_again and self.cell is not None:
            self.begin(self.cell)
        # A site that opens a file in every call keeps none of them.
        kept = [
            mark
            for site, count in inherited.items()
            if files.opens[site] < calls
            for mark in list(self._kept[site].values())[:count]
        ]
        with _unseen():
            at_start = self._at_start.reads(float("inf"), [], self._working_folder)
            return at_start, files.reads(reached, kept, self._working_folder)

    @property
    def _row(self) -> int:
        return BETWEEN_CALLS if self.cell is None else self.cell[POSITION]

    def _paths(self, given: Any) -> tuple[str, str]:
        """As it is to be recorded, and as an absolute path."""
        path = os.fsdecode(given)
        absolute = os.path.abspath(path)
        return path if path[:1] != "/" and os.getcwd() == self._working_folder else absolute, absolute

    def _open(self, frame: FrameType, given: Any, _mode: object, flags: int) -> None:
        if isinstance(given, int) or (opener := opener_at(frame)) is None:
            return
        if opener.party is Party.REFERENCE_READER:
            self._read(os.fsdecode(given), opener.site)
            return
        path, absolute = self._paths(given)
        if "://" in path and not path.startswith("s3://"):
            return  # To stamp it would take a client of our own, and its address may hold a secret.
        if flags & _WRITE_FLAGS:
            self._write(frame, "", absolute)
        elif flags & os.O_RDWR:
            self._read_or_write(path)
        elif absolute not in self._files.written and not is_irrelevant(absolute):
            if opener.party is not Party.USER and path.endswith(CODE_SUFFIXES):
                return
            self._files.opens[opener.site] += 1
            beside = model_files(os.path.dirname(path)) if path.endswith(MODEL_DESCRIPTIONS) else ()
            for one in (path, *beside):
                self._read(one, opener.site)

    def _read(self, path: str, site: object) -> None:
        try:
            stat = os.stat(path)
            version: object = path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        except OSError:
            version = path
        kept = {} if site in _MEDIA_SITES or self.cell is None else self._kept.setdefault(site, {})
        marked = pinned_mark_of if site is Party.REFERENCE_READER else mark_of
        if version not in self._files.read and (mark := kept.get(version) or marked(path)):
            self._files.read[version] = mark, self._row
            if len(kept) < MAX_KEPT_FILES_A_SITE:
                kept[version] = mark

    def _write(self, _frame: FrameType, _source: Any, target: Any, *_: object) -> None:
        if not is_irrelevant(absolute := self._paths(target)[1]):
            self._files.written.add(absolute)

    def _read_or_write(self, given: Any) -> None:
        """It counts as read, unless it has changed by the end of the task."""
        path, absolute = self._paths(given)
        files = self._files
        if absolute not in files.read_or_written and not is_irrelevant(absolute) and (mark := mark_of(path)):
            files.read_or_written[absolute] = mark, self._row

    def _connect(self, _frame: FrameType, database: Any) -> None:
        self._read_or_write(os.fsdecode(database).removeprefix("file:").partition("?")[0])

    def _run_program(
        self, frame: FrameType, _program: Any, arguments: Any, folder: Any, _environment: Any
    ) -> None:
        if opener_at(frame) is not None:
            words = list(map(os.fsdecode, arguments))
            for word in shlex.split(words[2]) if words[:2] == ["/bin/sh", "-c"] else words:
                self._read_or_write(os.path.join(os.fsdecode(folder or ""), word))

    def _list(self, frame: FrameType, folder: Any) -> None:
        if not isinstance(folder, int) and (opener := opener_at(frame)) and opener.party in _FOR_THE_USER:
            path, absolute = self._paths(folder or ".")
            if (key := (path,)) not in self._files.read and not is_irrelevant(absolute + "/"):
                self._files.opens[opener.site] += 1
                if mark := listing_of(path):
                    self._files.read[key] = mark, self._row
                    if len(kept := self._kept.setdefault(opener.site, {})) < MAX_KEPT_FILES_A_SITE:
                        kept[key] = mark

    def _import(self, frame: FrameType, code: Any) -> None:
        """A module of the user's that is imported under a computed name is no part of the job's identity."""
        if isinstance(code, CodeType) and frame.f_code.co_name == "_call_with_frames_removed":
            path, name = code.co_filename, frame.f_back and frame.f_back.f_locals["module"].__name__
            if path not in self._hashed_modules and os.path.isfile(path) and is_users_file(name or "", path):
                self._read(path, path)

    def _get_variable(self, frame: FrameType, name: str) -> None:
        if name in self.variables or (opener := opener_at(frame)) is None or opener.party is not Party.USER:
            return
        if name in self._listed:
            # Copying them all, as for a subprocess, must not make them all count.
            self._listed.remove(name)
            constants = opener.site[0].co_consts  # type: ignore[index]
            if not any(isinstance(one, str) and len(one) > 1 and name.startswith(one) for one in constants):
                return
        self.variables[name] = self._environment.get(name)

    def _list_variables(self, _frame: FrameType, names: list[str]) -> None:
        self._listed = set(names)


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Watcher._open,
    "os.rename": Watcher._write,
    "os.listdir": Watcher._list,
    "os.scandir": Watcher._list,
    "sqlite3.connect": Watcher._connect,
    "subprocess.Popen": Watcher._run_program,
    "exec": Watcher._import,
}


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    _thread.is_busy = True
    try:
        yield
    finally:
        _thread.is_busy = False


def _tell(handler: Callable[..., None], *arguments: Any) -> None:
    if not getattr(_thread, "is_busy", False):
        # The call that is being watched is left to refuse a bad argument.
        with _unseen(), contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            for watcher in list(_watchers):
                handler(watcher, sys._getframe(2), *arguments)


@functools.cache
def _install() -> None:
    environ: Any = type(os.environ)
    get, iterate = environ.__getitem__, environ.__iter__

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _HANDLERS and _watchers:
            _tell(_HANDLERS[event], *arguments)

    def watched_get(self: Any, name: Any) -> Any:
        if _watchers and type(name) is str:
            _tell(Watcher._get_variable, name)
        return get(self, name)

    def watched_iterate(self: Any) -> Any:
        if _watchers:
            _tell(Watcher._list_variables, list(iterate(self)))
        return iterate(self)

    sys.addaudithook(on_event)
    environ.__getitem__, environ.__iter__ = watched_get, watched_iterate
    os.register_at_fork(after_in_child=_watchers.clear)
