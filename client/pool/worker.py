"""One process of a pool, from both sides. Orders and outcomes cross as MessagePack."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Protocol

import msgspec

from ...model.errors import InvalidConfigError
from ...transport.directory.titles import set_title
from .calls import INTERRUPT, Caller, Outcome, blame
from .job import Code


class Worker(Protocol):
    """What a dispatcher needs of whoever runs its handler."""

    pipe: Connection
    """It takes an order, and becomes readable with the outcome. It is closed with the worker."""
    is_loaded: bool

    def is_alive(self) -> bool: ...

    def receive(self) -> Outcome:
        """Call it only when it will not block."""

    def interrupt(self) -> None:
        """Makes the handler raise, so that it can clean up."""

    def kill(self) -> None:
        """Ends the handler and all that it started, if that can be done."""


class WorkerProcess:
    def __init__(self, code: Code) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far = context.Pipe()
        self._process = context.Process(target=_main, args=(code, far), name="worker")
        self._process.start()
        far.close()
        assert self._process.pid
        self._pid = self._process.pid
        self.is_loaded = False

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def receive(self) -> Outcome:
        """The first outcome is that of loading the handler."""
        try:
            if not (self._process.is_alive() or self.pipe.poll()):
                raise EOFError
            outcome = msgspec.msgpack.decode(self.pipe.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            self.kill()
            code = self._process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            outcome = Outcome(f"the worker {how}", was_signalled=code < 0)
            if code < 0 and not self.is_loaded:
                return outcome  # It may have been someone else's doing.
        if outcome.error and not self.is_loaded:
            raise InvalidConfigError(f"handler: a worker could not load it: {outcome.error}.")
        self.is_loaded = True
        return outcome

    def interrupt(self) -> None:
        if self._process.is_alive():
            with suppress(ProcessLookupError, PermissionError):
                os.kill(self._pid, INTERRUPT)
                os.killpg(self._pid, signal.SIGTERM)

    def kill(self) -> None:
        if self.pipe.closed:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _main(code: Code, pipe: Connection) -> None:
    # Whatever a handler starts ends with its worker, and so never runs beside the next attempt.
    os.setpgid(0, 0)
    set_title("tidelog-worker")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # A service manager may signal every process at once. It is for the pool to say when time is up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    threading.Thread(target=_end_with_pool, daemon=True).start()
    sys.path[:] = code.path
    outcome = Outcome()
    try:
        caller = Caller(pickle.loads(code.pickled))
    except Exception as error:
        blame(outcome, error)
        pipe.send_bytes(msgspec.msgpack.encode(outcome))
        return
    signal.signal(INTERRUPT, caller.on_interrupt)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(msgspec.msgpack.encode(outcome))
            outcome = caller.call(pipe.recv_bytes(), BaseException)
            if os.getpid() != os.getpgrp():
                os._exit(0)  # The handler forked, and only the worker may answer.


def _end_with_pool() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [INTERRUPT])  # It must wake the handler's thread.
    if pool := multiprocessing.parent_process():
        pool.join()
        os.killpg(0, signal.SIGKILL)
