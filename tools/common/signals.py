"""For a command that starts nodes, and must end them however it is ended itself."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def ignore_signals() -> None:
    """Until the end of `exit_on_signal`."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """The first signal unwinds the run. Later ones must not interrupt its cleaning up."""

    def exit_once(number: int, _: object) -> None:
        ignore_signals()
        sys.exit(128 + number)

    previous = {number: signal.getsignal(number) for number in _ENDING_SIGNALS}
    for number, handler in previous.items():
        if (number, handler) != (signal.SIGHUP, signal.SIG_IGN):  # As under `nohup`.
            signal.signal(number, exit_once)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
