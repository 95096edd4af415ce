"""Pickled messages over a private socket, and the messages that a worker and its supervisor exchange."""

from __future__ import annotations

import pickle
import socket
import struct
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .exceptions import PackedError

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 1 << 16


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.at_end = False
        self._received = bytearray()
        # The user's threads log through the socket that the main thread sends results on.
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Wait for the next message. Raises `EOFError` when the other end has closed."""
        while not self._has_message():
            if not self._read(0):
                raise EOFError
        return self._take_message()

    def drain(self) -> list[Any]:
        """The messages that have arrived whole. Never waits: the sender may have died in mid-message."""
        try:
            while self._read(socket.MSG_DONTWAIT) == _READ_BYTES:
                pass
        except BlockingIOError:
            pass
        messages = []
        while self._has_message():
            messages.append(self._take_message())
        return messages

    def _read(self, flags: int) -> int:
        try:
            data = self.socket.recv(_READ_BYTES, flags)
        except ConnectionError:
            data = b""
        self._received += data
        self.at_end = not data
        return len(data)

    def _message_end(self) -> int:
        length: int = _LENGTH.unpack_from(self._received)[0]
        return _LENGTH.size + length

    def _has_message(self) -> bool:
        return len(self._received) >= _LENGTH.size and len(self._received) >= self._message_end()

    def _take_message(self) -> Any:
        end = self._message_end()
        data = self._received[_LENGTH.size : end]
        del self._received[:end]
        return pickle.loads(data)


@dataclass(frozen=True)
class Launch:
    """To the template, beside the new worker's file descriptors."""

    preload: tuple[str, ...]
    start_method: str


@dataclass(frozen=True)
class Launched:
    pid: int
    forked: bool


@dataclass(frozen=True)
class Exited:
    exit_code: int
    """Negative for a signal."""


@dataclass(frozen=True)
class Setup:
    payload_path: str | None
    prepare: str | None
    module_roots: Mapping[str, str]
    environment: dict[str, str]
    working_folder: str | None
    rank: int
    log_levels: Mapping[str, int]
    memory_share_bytes: int
    reported_modules: tuple[str, ...]


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Done:
    result: Any
    warmup_seconds: float
    has_grown: bool
    imported: tuple[str, ...]
    """Those of `Setup.reported_modules` that the worker has imported."""


@dataclass(frozen=True)
class Broke:
    error: PackedError
