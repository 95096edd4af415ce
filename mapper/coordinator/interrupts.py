"""Turn Ctrl-C into a request that the coordinator can act on between two steps."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class StopRequest:
    """Why a job should stop, set from a signal handler or another thread."""

    reason: BaseException | None = None

    def raise_if_set(self) -> None:
        if self.reason is not None:
            raise self.reason


@contextlib.contextmanager
def deferring_ctrl_c(request: StopRequest, unless: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """The first Ctrl-C lets tasks hand in what they have. A second raises at once."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def on_first(*_: object) -> None:
        request.reason = KeyboardInterrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if unless():
            raise request.reason

    signal.signal(signal.SIGINT, on_first)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if isinstance(request.reason, KeyboardInterrupt):
        raise request.reason
