"""How each actor's process begins and ends."""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import sys
import time
import traceback
from dataclasses import dataclass

from ..model.audit import AuditRecord
from ..model.errors import NodeUnavailableError, TidelogError
from ..model.settings import Settings
from ..transport.directory.launch import EXIT_FATAL
from ..transport.directory.layout import NodeDirectory
from ..transport.directory.titles import set_title
from ..transport.messages.envelope import encode
from ..transport.messages.internal.broker import Join, Role
from ..transport.sockets.connection import Connection
from ..transport.sockets.targets import Local, for_actors
from .heartbeat import Heartbeat
from .tuning import tune

SHELLS = {
    "broker": ".broker.shell",
    "writer": ".writer.writer",
    "reader": ".reader.reader",
    "peer-link": ".link.shell",
}
_PR_SET_PDEATHSIG = 1
_REDIAL_S = 0.02


@dataclass(frozen=True, slots=True)
class Launch:
    """What the supervisor hands to an actor."""

    role: Role
    directory: NodeDirectory
    settings: Settings
    supervisor_pid: int
    instance: int

    @property
    def title(self) -> str:
        return f"tidelog-{self.role} {self.directory.path}"


def main_from_stdin() -> None:
    """Standard input is a pipe that only the supervisor wrote to."""
    main(pickle.load(sys.stdin.buffer))


def main(launch: Launch) -> None:
    _die_with_parent(launch.supervisor_pid)
    set_title(launch.title)
    tune()
    heartbeat = Heartbeat(launch.directory, launch.role, launch.supervisor_pid)
    signal.signal(signal.SIGTERM, lambda *_: setattr(heartbeat, "stopping", True))
    status = 0
    try:
        shell = importlib.import_module(SHELLS[launch.role], __package__)
        with heartbeat:
            launch.directory.succeed(launch.role)
        gc.freeze()
        shell.run(launch, heartbeat)
    except TidelogError as error:
        heartbeat.fatal(error)
        status = EXIT_FATAL
    except Exception as error:
        details = {"actor": launch.role, "traceback": traceback.format_exc()}
        heartbeat.audit(
            AuditRecord("actor_crashed", f"{launch.role} crashed: {error!r}", {**details})
        )
        status = 1
    heartbeat.close()
    os._exit(status)


def _die_with_parent(parent_pid: int) -> None:
    """Works even in a process that is stopped, where no thread of its own could notice."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)


def join_broker(launch: Launch, heartbeat: Heartbeat, tick_s: float) -> Connection | None:
    """Waits for a broker. None if the actor is told to stop first."""
    while not heartbeat.stopping:
        heartbeat.turns += 1
        try:
            connection = Connection(Local(launch.directory, for_actors("broker")), tick_s).dial()
        except NodeUnavailableError:
            time.sleep(_REDIAL_S)
            continue
        if connection.send(encode(0, Join(launch.role, time.monotonic()))):
            return connection
        connection.close()
    return None
