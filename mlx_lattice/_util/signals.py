"""Stopping in good order, whether Ctrl-C, ``kill`` or a closed terminal asks for it."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Stopped(KeyboardInterrupt):
    """A signal asked the process to stop. ``status`` is the exit status that shells expect."""

    def __init__(self, number: int, *message: str) -> None:
        super().__init__(*message)
        self.status = 128 + number


def _raise_stopped(number: int, _: object) -> NoReturn:
    raise Stopped(number)


@contextmanager
def stops_handled(handler: Callable[[int, object], None] = _raise_stopped) -> Iterator[None]:
    """Handle those of the signals that the program neither ignores nor handles itself."""
    unclaimed = (signal.SIG_DFL, signal.default_int_handler, _raise_stopped)
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in _STOPS if is_main and signal.getsignal(n) in unclaimed]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


@contextmanager
def stops_deferred() -> Iterator[list[int]]:
    """Note a first signal in the list, so that the work in hand can end. A second one raises."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise Stopped(number)
        received.append(number)

    with stops_handled(note):
        yield received
