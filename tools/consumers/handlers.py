"""`tidelog work`: turns what was typed into a handler, and runs the pool until it is stopped."""

import importlib
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import reduce
from typing import Any

from ...client import Bus, Event, InvalidConfigError
from ...client.pool.logs import log_to_stderr
from ...model.cloudevents import to_json
from ..common.terminal import silence_stdout


@dataclass(frozen=True, slots=True)
class Command:
    """Runs a program with a line for each event on its standard input. Status 0 acknowledges."""

    words: tuple[str, ...]

    def __call__(self, given: Event | list[Event]) -> None:
        lines = [
            to_json(event) + b"\n" for event in (given if isinstance(given, list) else [given])
        ]
        # Unlike `subprocess.run`, this waits for an interrupted program to clean up.
        with subprocess.Popen(self.words, stdin=subprocess.PIPE) as program:
            program.communicate(b"".join(lines))
        if program.returncode:
            raise subprocess.CalledProcessError(program.returncode, self.words)


@dataclass(frozen=True, slots=True)
class Named:
    """Each worker imports the function itself, so that nothing of its module has to be pickled."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self.name,)

    def __call__(self, event: Event) -> object:
        return _load(self.name)(event)


def _load(name: str) -> Any:
    module, _, path = name.partition(":")
    function = reduce(getattr, path.split("."), importlib.import_module(module))
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function


def work(bus: Bus, channel: str, handler: str | None, words: tuple[str, ...], **job: Any) -> None:
    if words and not shutil.which(words[0]):
        raise InvalidConfigError(f"command: {words[0]} was not found, or cannot be run.")
    if handler and not all(handler.partition(":")):
        raise InvalidConfigError(f"handler: {handler!r} is not MODULE:FUNCTION.")
    if handler and sys.__stdout__ is None:  # As in any Python program, `print` then does nothing.
        silence_stdout()
    sys.path.insert(0, os.getcwd())
    signal.signal(signal.SIGTERM, lambda *_: bus.close())
    if not handler:  # A program is a process in any case, and only a worker can end all of it.
        job["processes"] = 1 if job["processes"] == 0 else job["processes"]
        bus.work(channel, Command(words), raw=True, **job)
    elif job["processes"] == 0:
        log_to_stderr(job["consumer"])
        try:
            function = _load(handler)
        except Exception as error:
            raise InvalidConfigError(f"handler: it cannot be loaded: {error!r}.") from None
        bus.work(channel, function, **job)
    else:
        bus.work(channel, Named(handler), **job)
