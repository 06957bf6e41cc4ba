"""For a command that starts nodes, and must end them however it is ended itself."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """The first signal unwinds the run. Later ones must not interrupt its cleaning up."""

    def exit_once(number: int, _: object) -> None:
        for each in _ENDING_SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        sys.exit(128 + number)

    previous = {number: signal.signal(number, exit_once) for number in _ENDING_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
