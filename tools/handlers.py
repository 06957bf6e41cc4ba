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

from ..client import Bus, Event, InvalidConfigError
from ..model.cloudevents import to_json


@dataclass(frozen=True, slots=True)
class Command:
    """Runs a program with the event on its standard input. Exit status 0 acknowledges it."""

    words: tuple[str, ...]

    def __call__(self, event: Event) -> None:
        subprocess.run(self.words, input=to_json(event) + b"\n", check=True)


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
    sys.path.insert(0, os.getcwd())
    signal.signal(signal.SIGTERM, lambda *_: bus.close())
    bus.work(channel, Named(handler) if handler else Command(words), raw=not handler, **job)
