"""`processes=0`: the caller's own thread or loop is the one worker, and a thread runs the pool.

Nothing here can be killed. A blocking handler is interrupted by a signal, which only the main
thread takes, and one on a loop is cancelled. The pool waits for a handler that neither reaches.
"""

import inspect
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ...model.errors import InvalidConfigError
from .calls import INTERRUPT, Caller, Outcome, blame, flush_output
from .dispatcher import Host
from .job import Handling, Job
from .standby import Pool

if TYPE_CHECKING:
    import asyncio


class _PoolThread:
    """It is also the pool's view of its worker, and `far` is the caller's end of that."""

    def __init__(
        self, pool: Pool, is_closed: Callable[[], bool], interrupt: Callable[[], object]
    ) -> None:
        self.pipe, self.far = multiprocessing.Pipe()
        self.is_loaded, self.is_stopping = True, False
        self.parting = Outcome("the caller has left", was_signalled=True)
        """The outcome of a call that the caller leaves in the middle."""
        self._interrupt = interrupt
        self._failure: BaseException | None = None
        host = Host(lambda: self, lambda: self.is_stopping or is_closed())
        self._thread = threading.Thread(
            target=self._run, args=(pool, host), name="tidelog-pool", daemon=True
        )
        self._thread.start()

    def _run(self, pool: Pool, host: Host) -> None:
        try:
            pool.run(host)
        except BaseException as error:
            self._failure = error
        finally:
            self.pipe.close()

    def is_alive(self) -> bool:
        return True

    def receive(self) -> Outcome:
        try:
            return msgspec.msgpack.decode(self.pipe.recv_bytes(), type=Outcome)
        except (EOFError, OSError):
            self.pipe.close()
            return self.parting

    def interrupt(self) -> None:
        self._interrupt()

    def kill(self) -> None:
        pass

    # The caller's side

    def next_order(self) -> bytes | None:
        with suppress(EOFError, ConnectionError):
            return self.far.recv_bytes()
        return None

    def answer(self, outcome: Outcome) -> None:
        with suppress(ConnectionError):
            self.far.send_bytes(msgspec.msgpack.encode(outcome))

    def leave(self) -> None:
        self.is_stopping = True
        self.far.close()

    def join(self) -> None:
        self._thread.join()
        if self._failure:
            raise self._failure


def run_in_caller(job: Job, handling: Handling, is_closed: Callable[[], bool]) -> None:
    caller, ident, pid = Caller(handling), threading.get_ident(), os.getpid()
    is_main = threading.current_thread() is threading.main_thread()
    if job.job_timeout_s and not is_main:
        raise _cannot_time("only the main thread can be interrupted", "Call work from there")
    if _is_async(handling) and _is_loop_running():
        raise InvalidConfigError(
            "handler: with processes=0, an `async` one cannot run while this thread's loop waits "
            "for `work`. Await the `work` of a client from `connect_async`."
        )
    with ExitStack() as stack:
        if is_main:
            before = signal.signal(INTERRUPT, caller.on_interrupt)
            stack.callback(signal.signal, INTERRUPT, signal.SIG_DFL if before is None else before)
        interrupt = partial(signal.pthread_kill, ident, INTERRUPT) if is_main else lambda: None
        thread = _PoolThread(Pool(job), is_closed, interrupt)
        stack.callback(thread.join)
        stack.callback(thread.leave)
        while order := thread.next_order():
            try:
                outcome = caller.call(order, Exception)
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # It counts, or one event could end every run.
                blame(outcome := Outcome(), error)
                thread.parting = outcome
                raise
            finally:
                if os.getpid() != pid:
                    os._exit(0)  # The handler forked, and only the caller may answer.
            thread.answer(outcome)


async def run_on_loop(job: Job, handling: Handling, is_closed: Callable[[], bool]) -> None:
    import asyncio

    worker = _LoopWorker(handling)
    if job.job_timeout_s and not worker.is_async:
        raise _cannot_time("only an `async def` handler can be cancelled", "Make it one")
    thread = _PoolThread(await asyncio.to_thread(Pool, job), is_closed, worker.interrupt)
    serving = asyncio.create_task(worker.serve(thread))
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        thread.is_stopping = True
        await serving  # The handler has its grace, unless this is cancelled too.
        raise
    finally:
        thread.leave()
        await asyncio.to_thread(thread.join)


class _LoopWorker:
    """A handler that is not `async` runs in a thread, so that it does not hold up the loop."""

    def __init__(self, handling: Handling) -> None:
        import asyncio

        self._caller, self.is_async = Caller(handling), _is_async(handling)
        self._loop = asyncio.get_running_loop()
        self._timeout: asyncio.Timeout | None = None

    def interrupt(self) -> None:
        """From any thread."""
        if timeout := self._timeout:
            self._loop.call_soon_threadsafe(self._expire, timeout)

    def _expire(self, timeout: "asyncio.Timeout") -> None:
        if timeout is self._timeout and not timeout.expired():
            timeout.reschedule(0)

    async def serve(self, thread: _PoolThread) -> None:
        import asyncio

        while True:
            self._loop.add_reader(fd := thread.far.fileno(), (readable := asyncio.Event()).set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(fd)
            if not (order := thread.next_order()):
                return
            thread.answer(await self._call(order))

    async def _call(self, order: bytes) -> Outcome:
        import asyncio

        outcome, timeout = Outcome(), asyncio.timeout(None)
        begin = partial(self._caller.begin, order, outcome)
        try:
            if rest := begin() if self.is_async else await asyncio.to_thread(begin):
                async with timeout as self._timeout:
                    await rest
        except Exception as error:
            blame(outcome, (timeout.expired() and error.__cause__) or error)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            blame(outcome, error)  # It was something of the handler's own that was cancelled.
        finally:
            self._timeout = None
            flush_output()
        outcome.was_interrupted = timeout.expired()
        return outcome


def _is_async(handling: Handling) -> bool:
    handler = handling.handler
    return any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))


def _is_loop_running() -> bool:
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return False


def _cannot_time(cause: str, remedy: str) -> InvalidConfigError:
    return InvalidConfigError(
        f"job_timeout: with processes=0, {cause}. {remedy}, or use processes=1."
    )
