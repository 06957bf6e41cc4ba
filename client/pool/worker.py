"""One process of a pool, from both sides. Events and outcomes cross as MessagePack."""

import inspect
import multiprocessing
import os
import pickle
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
from ...transport.launch import die_with_parent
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
        self._process = context.Process(target=_main, args=(code, far, os.getpid()), name="worker")
        self._process.start()
        far.close()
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
            if code < 0:
                return outcome
        if outcome.error and not self.is_loaded:
            raise InvalidConfigError(f"handler: a worker could not load it: {outcome.error}.")
        self.is_loaded = True
        return outcome

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _main(code: Code, pipe: Connection, pool_pid: int) -> None:
    die_with_parent(pool_pid)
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


def _end_with_pool() -> None:
    if pool := multiprocessing.parent_process():
        pool.join()
        os._exit(1)


def _handle(handler: Handler, event: Event) -> Outcome:
    try:
        if inspect.iscoroutine(result := handler(event)):
            import asyncio

            asyncio.run(result)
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
