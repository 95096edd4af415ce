"""Pickled messages over a `multiprocess` connection, whose other end may stop or die at any moment.

Of that library only connections and `wait` are used. Its pools and queues hang when a worker is killed, since
they share locks and pipes among workers. Its spawn and forkserver run the user's script again, and its one
forkserver cannot follow each pool's environment and imports. Its `send` pickles with dill, which is slow.
"""

import contextlib
import itertools
import os
import pickle
import select
import socket
import struct
from typing import Any

from multiprocess.connection import Connection

_PREFIX = struct.Struct("<Q?")
"""Which message a piece belongs to, and whether it is the last."""
_PIECE_BYTES = select.PIPE_BUF - _PREFIX.size - 4
"""With the length that `send_bytes` adds, a piece is one write that arrives whole or not at all."""
MAX_PIECES_AT_ONCE = 512


class Channel:
    """Messages go in pieces. `recv_bytes` would wait for ever on half of a large one, and with it the watchdog.

    For the same reason any thread may send, with no lock.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.at_end = False
        self._numbers = itertools.count()
        self._unfinished: dict[int, list[bytes]] = {}

    def send(self, message: object) -> None:
        data, number = pickle.dumps(message, pickle.HIGHEST_PROTOCOL), next(self._numbers)
        for start in range(0, len(data), _PIECE_BYTES):
            stop = start + _PIECE_BYTES
            self.connection.send_bytes(_PREFIX.pack(number, stop >= len(data)) + data[start:stop])

    def tell(self, message: object) -> None:
        """For an end that may be gone, which reading will show."""
        with contextlib.suppress(OSError):
            self.send(message)

    def hang_up(self) -> None:
        """Closing would not do: the answer is still to be read, and forks of this process hold copies."""
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(self.connection.fileno())) as end:
            end.shutdown(socket.SHUT_WR)

    def receive(self) -> Any:
        """Wait for the next message. Raises `EOFError` when the other end has hung up."""
        while not self.at_end:
            for message in self._read_piece():
                return message
        raise EOFError

    @property
    def has_room(self) -> bool:
        """Whether a message of one piece can be sent without waiting."""
        poller = select.poll()
        poller.register(self.connection.fileno(), select.POLLOUT)
        return bool(poller.poll(0))

    def drain(self, seconds: float = 0.0) -> list[Any]:
        """Messages that have arrived whole. Waits only for the first piece, and lets no flood hold the reader."""
        messages = []
        for number in range(MAX_PIECES_AT_ONCE):
            if self.at_end or not self.connection.poll(0.0 if number else seconds):
                break
            messages += self._read_piece()
        return messages

    def _read_piece(self) -> list[Any]:
        """The message that it completes, if any."""
        try:
            piece = self.connection.recv_bytes()
        except (EOFError, ConnectionError):
            self.at_end = True
            return []
        number, is_last = _PREFIX.unpack_from(piece)
        self._unfinished.setdefault(number, []).append(piece[_PREFIX.size :])
        return [pickle.loads(b"".join(self._unfinished.pop(number)))] if is_last else []
