"""How each actor's process begins and ends."""

import gc
import importlib
import os
import signal
import time
import traceback
from dataclasses import dataclass

from ..model.audit import AuditRecord
from ..model.errors import NodeUnavailableError, TidelogError
from ..model.settings import Settings
from ..transport.connection import Connection, Local
from ..transport.directory import NodeDirectory
from ..transport.envelope import encode
from ..transport.internal import Join, Role
from ..transport.launch import EXIT_FATAL, die_with_parent
from .pulse import Pulse

_SHELLS = {
    "broker": ".broker.shell",
    "writer": ".writer",
    "reader": ".reader",
    "peer-link": ".link.shell",
}
_REDIAL_S = 0.02


@dataclass(frozen=True, slots=True)
class Launch:
    """What the supervisor hands to an actor."""

    role: Role
    directory: NodeDirectory
    settings: Settings
    supervisor_pid: int
    instance: int


def main(launch: Launch) -> None:
    die_with_parent(launch.supervisor_pid)
    pulse = Pulse(launch.directory, launch.role, launch.supervisor_pid)
    signal.signal(signal.SIGTERM, lambda *_: setattr(pulse, "stopping", True))
    status = 0
    try:
        shell = importlib.import_module(_SHELLS[launch.role], __package__)
        with pulse:
            launch.directory.succeed(launch.role)
        gc.freeze()
        shell.run(launch, pulse)
    except TidelogError as error:
        pulse.fatal(error)
        status = EXIT_FATAL
    except Exception as error:
        details = {"actor": launch.role, "traceback": traceback.format_exc()}
        pulse.audit(AuditRecord("actor_crashed", f"{launch.role} crashed: {error!r}", {**details}))
        status = 1
    pulse.close()
    os._exit(status)


def join_broker(launch: Launch, pulse: Pulse, tick_s: float) -> Connection | None:
    """Waits for a broker. None if the actor is told to stop first."""
    while not pulse.stopping:
        pulse.turns += 1
        try:
            connection = Connection(Local(launch.directory), tick_s).dial()
        except NodeUnavailableError:
            time.sleep(_REDIAL_S)
            continue
        if connection.send(encode(0, Join(launch.role, time.monotonic()))):
            return connection
        connection.close()
    return None
