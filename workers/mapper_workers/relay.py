"""Bring what a worker prints, logs and warns to the caller's streams, handlers and filters."""

import codecs
import contextlib
import importlib
import logging
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from .channel import Channel
from .exceptions import dumps_for_caller, loads_from_worker

MAX_UNFINISHED_LINE_CHARS = 1 << 16
_PLAIN_TYPES = (str, int, float, bool, type(None))


class Printed(NamedTuple):
    stream_name: str
    text: str


class Logged(NamedTuple):
    attributes: dict[str, Any]


class Warned(NamedTuple):
    text: str
    categories: tuple[bytes, ...]
    """The category and its bases, pickled: the caller uses the first that it knows."""
    filename: str
    line: int
    module: str | None


class LoggedToLoguru(NamedTuple):
    level: str
    number: int
    text: str
    origin: dict[str, Any]


class Cautioned(NamedTuple):
    """A warning about the job, and not from the user's code."""

    text: str


Utterance = Printed | Logged | LoggedToLoguru | Warned | Cautioned


Listener = Callable[[Utterance], None]


def log_levels() -> dict[str, int]:
    """The caller's levels by logger name, so that a worker sends no record that would be dropped."""
    loggers = list(logging.root.manager.loggerDict.values())
    levels = {one.name: one.level for one in loggers if isinstance(one, logging.Logger) and one.level}
    return {"": logging.root.level, **levels}


def forward_logs_and_warnings(channel: Channel, levels: Mapping[str, int], classes: Sequence[type]) -> None:
    """Runs in a worker."""
    worker_pid = os.getpid()

    def send(message: Logged | Warned, as_text: str) -> None:
        if os.getpid() == worker_pid:
            channel.send(message)
        else:  # A process that the user's code forked would garble the worker's messages.
            print(as_text, file=sys.stderr)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                text = self.format(record)
                plain = {key: value for key, value in vars(record).items() if type(value) in _PLAIN_TYPES}
                send(Logged({**plain, "msg": record.getMessage(), "args": None, "exc_info": None}), text)
            except Exception:
                self.handleError(record)

    def show_warning(message: Any, category: type[Warning], filename: str, lineno: int, *_: Any) -> None:
        categories = []
        for base in category.__mro__:
            if issubclass(base, Warning):
                with contextlib.suppress(Exception):
                    categories.append(dumps_for_caller(base, classes))
        warned = Warned(str(message), tuple(categories), filename, lineno, _module_running(filename))
        send(warned, f"{filename}:{lineno}: {category.__name__}: {message}")

    logging.root.handlers = [Handler()]
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    warnings.resetwarnings()
    warnings.simplefilter("default")
    warnings.showwarning = show_warning  # type: ignore[assignment]


def forward_loguru(channel: Channel) -> None:
    """Runs in a worker, once the payload has imported what it needs."""
    worker_pid = os.getpid()

    def sink(message: Any) -> None:
        record = message.record
        if os.getpid() != worker_pid:
            print(message, end="", file=sys.stderr)
            return
        origin = {name: record[name] for name in ("name", "module", "function", "line")}
        origin["extra"] = {
            key: one if type(one) in _PLAIN_TYPES else str(one) for key, one in record["extra"].items()
        }
        level = record["level"]
        channel.send(LoggedToLoguru(level.name, level.no, message.removesuffix("\n"), origin))

    if loguru := sys.modules.get("loguru"):
        loguru.logger.remove()
        loguru.logger.add(sink, level=0, format="{message}", backtrace=False, diagnose=False)


def _module_running(filename: str) -> str | None:
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename != filename:
        frame = frame.f_back
    return frame.f_globals.get("__name__") if frame else None


class Replayer:
    """Runs in the caller. `make_way` takes the progress bar off the screen while something is written."""

    def __init__(
        self,
        make_way: Callable[[], AbstractContextManager[object]],
        classes: Sequence[type],
        warn: Callable[[str], None],
    ) -> None:
        self._make_way = make_way
        self._classes = classes
        self._warn_caller = warn
        self._warnings_seen: set[Warned | Cautioned] = set()

    def hear(self, utterance: Utterance) -> None:
        match utterance:
            case Printed(stream_name, text):
                self._write(stream_name, text)
            case Logged():
                self._log(utterance)
            case LoggedToLoguru():
                self._log_to_loguru(utterance)
            case Warned() | Cautioned():
                self._warn(utterance)

    def warn(self, text: str) -> None:
        self._warn(Cautioned(text))

    def _write(self, stream_name: str, text: str) -> None:
        stream = getattr(sys, stream_name)
        if stream is None:
            return
        # A closed pipe (`| head`) or a narrow encoding must not end a long job.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with self._make_way(), contextlib.suppress(OSError, ValueError):
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()

    def _log(self, logged: Logged) -> None:
        record = logging.makeLogRecord(logged.attributes)
        if record.levelno > logging.root.manager.disable:
            with self._make_way():
                logging.getLogger(record.name).handle(record)

    def _log_to_loguru(self, logged: LoggedToLoguru) -> None:
        logger = importlib.import_module("loguru").logger.patch(lambda record: record.update(logged.origin))
        with self._make_way():
            try:
                logger.log(logged.level, logged.text)
            except ValueError:  # Only the worker knows that level by name.
                logger.log(logged.number, logged.text)

    def _warn(self, warned: Warned | Cautioned) -> None:
        # Every new worker warns afresh; a plain loop would warn once.
        if warned in self._warnings_seen:
            return
        self._warnings_seen.add(warned)
        with self._make_way():
            if isinstance(warned, Cautioned):
                self._warn_caller(warned.text)
                return
            warnings.warn_explicit(
                self._rebuild(warned), None, warned.filename, warned.line, warned.module or warned.filename
            )

    def _rebuild(self, warned: Warned) -> Warning:
        for pickled in warned.categories:
            with contextlib.suppress(Exception):
                warning: Warning = loads_from_worker(pickled, self._classes)(warned.text)
                return warning
        return UserWarning(warned.text)


class OutputPipe:
    """The caller's end of a worker's stdout or stderr. Gives whole lines, so that workers' lines never mix."""

    def __init__(self, fd: int, stream_name: str) -> None:
        os.set_blocking(fd, False)
        self.fd = fd
        self.stream_name = stream_name
        self.at_end = False
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self._unfinished = ""

    def read_lines(self) -> str:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.fd, 1 << 20)
            self.at_end = not data
            self._unfinished += self._decoder.decode(data)
        end = self._unfinished.rfind("\n") + 1
        if len(self._unfinished) - end > MAX_UNFINISHED_LINE_CHARS:
            end = len(self._unfinished)
        lines, self._unfinished = self._unfinished[:end], self._unfinished[end:]
        return lines

    def close(self) -> str:
        """Returns what was left to read."""
        text = self.read_lines() + self._unfinished
        os.close(self.fd)
        return text if not text or text.endswith("\n") else text + "\n"
