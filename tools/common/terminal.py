"""A command's standard streams: how it writes to people and to pipes."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...model.cloudevents import json_line


def print_json(value: object) -> None:
    sys.stdout.buffer.write(json_line(value) + b"\n")
    sys.stdout.flush()


def printable(text: object) -> str:
    """`text`, with nothing left in it that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def replace_closed_streams() -> None:
    """Takes their numbers, which the next file or socket would get. Call it before any is opened.

    Input and output are opened the wrong way round, so using them fails: a file must not pass for
    empty, nor an event for printed. Messages are discarded.
    """
    for name, mode, flags in (
        ("stdin", "r", os.O_WRONLY),
        ("stdout", "w", os.O_RDONLY),
        ("stderr", "w", os.O_WRONLY),
    ):
        if getattr(sys, name) is None:
            os.set_inheritable(fd := os.open(os.devnull, flags), True)
            setattr(sys, name, os.fdopen(fd, mode, errors="backslashreplace", closefd=False))


def silence_stdout() -> None:
    """What is printed from now on, or still waits for Python's last flush, is discarded."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def flush_or_silence_stdout() -> None:
    """Or Python would report the same failure as it exits, and change the exit status."""
    try:
        sys.stdout.flush()
    except OSError:
        silence_stdout()


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float, float | None, str], None]]:
    """Yields `show(done, total, note)`. It draws only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda done, total, note: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    note = TextColumn("{task.fields[note]}", markup=False)
    columns = label, BarColumn(), note, TimeRemainingColumn()
    console = Console(stderr=True)
    # On a thin link, minutes can pass between two steps.
    with Progress(*columns, console=console, transient=True, speed_estimate_period=600) as bar:
        task = bar.add_task(label, total=None, note="")
        yield lambda done, total, note: bar.update(task, completed=done, total=total, note=note)
