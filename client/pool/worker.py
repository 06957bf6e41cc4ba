"""One process of a pool, from both sides. Events and outcomes cross as MessagePack."""

import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from subprocess import CalledProcessError

import msgspec
from msgspec import Raw, Struct

from ...model.data import decode_data
from ...model.errors import InvalidConfigError
from ...model.event import Event
from ...transport.directory.titles import set_title
from .job import Code, Handler
from .schedule import Task


class _Order(Struct, array_like=True):
    event: Event
    is_json: bool


class Outcome(Struct, array_like=True):
    error: str | None = None


class Worker:
    def __init__(self, code: Code) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, far = context.Pipe()
        self._process = context.Process(target=_main, args=(code, far), name="worker")
        self._process.start()
        far.close()
        assert self._process.pid
        self._pid = self._process.pid
        self.task: Task | None = None
        self.is_loaded = False

    def give(self, task: Task) -> None:
        self.task, data = task, task.event.data
        order = _Order(msgspec.structs.replace(task.event, data=bytes(data)), isinstance(data, Raw))
        with suppress(OSError):  # `receive` will find it dead.
            self.pipe.send_bytes(msgspec.msgpack.encode(order))

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def receive(self) -> Outcome:
        """The first outcome is that of loading the handler. Call it only when it will not block."""
        try:
            if not self.pipe.poll():
                raise EOFError
            outcome = msgspec.msgpack.decode(self.pipe.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            self.kill()
            code = self._process.exitcode or 0
            how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
            outcome = Outcome(f"the worker {how}")
            if code < 0 and not self.is_loaded:
                return outcome  # It may have been someone else's doing.
        if outcome.error and not self.is_loaded:
            raise InvalidConfigError(f"handler: a worker could not load it: {outcome.error}.")
        self.is_loaded = True
        return outcome

    def kill(self) -> None:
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
    threading.Thread(target=_end_with_pool, daemon=True).start()
    sys.path[:] = code.path
    try:
        handler = pickle.loads(code.pickled)
    except Exception as error:
        pipe.send_bytes(msgspec.msgpack.encode(Outcome(_describe(error))))
        return
    outcome = Outcome()
    with suppress(EOFError, BrokenPipeError):
        while True:
            pipe.send_bytes(msgspec.msgpack.encode(outcome))
            order = msgspec.msgpack.decode(pipe.recv_bytes(), type=_Order)
            if order.is_json:
                order.event.data = (Raw if code.raw else decode_data)(order.event.data)
            outcome = _handle(handler, order.event)
            if os.getpid() != os.getpgrp():
                os._exit(0)  # The handler forked, and only the worker may answer.


def _end_with_pool() -> None:
    if pool := multiprocessing.parent_process():
        pool.join()
        os.killpg(0, signal.SIGKILL)


def _handle(handler: Handler, event: Event) -> Outcome:
    try:
        result = handler(event)
        if inspect.isgenerator(result) or inspect.isasyncgen(result):
            raise TypeError("the handler is a generator, so none of it has run")
        if inspect.isawaitable(result):
            import asyncio

            asyncio.run(asyncio.wait_for(result, None))
    except BaseException as error:
        return Outcome(_describe(error))
    finally:
        # What it printed must not be lost once the event counts as done.
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
    return Outcome()


def _describe(error: BaseException) -> str:
    text = "".join(traceback.format_exception_only(error)).strip()[:2000]
    frames = traceback.extract_tb(error.__traceback__)[1:]
    if frames and not isinstance(error, CalledProcessError):
        text += f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})"
    return text.encode(errors="backslashreplace").decode()
