"""How the supervisor starts an actor's process, and what it needs of one.

`multiprocessing` would add a sixth process, its resource tracker, and import the supervisor's
modules into every actor.
"""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Protocol

from .. import process

_ACTOR = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {process.__name__} import main_from_stdin; main_from_stdin()"
)


class Child(Protocol):
    @property
    def pid(self) -> int | None: ...
    def poll(self) -> int | None: ...
    def wait(self) -> object: ...
    def terminate(self) -> None: ...
    def kill(self) -> None: ...


StartActor = Callable[[process.Launch], Child]


def spawn_actor(launch: process.Launch) -> Child:
    # The node has left its first working directory, so a relative PYTHONPATH would miss.
    paths = [path for path in sys.path if isinstance(path, str)]
    # A title overwrites the arguments, so as one of them it is sure of its room.
    command = sys.executable, "-P", "-c", _ACTOR, launch.title, *paths
    readable, writable = os.pipe()
    # Ctrl-C reaches the whole group, and is for the supervisor alone. Children keep this mask.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGHUP))
    try:
        with open(writable, "wb") as pipe:
            pickle.dump(launch, pipe)
        return subprocess.Popen(command, stdin=readable)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(readable)
