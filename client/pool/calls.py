"""One call of a handler, wherever it runs: what goes in, what comes out, and how it is ended."""

import inspect
import os
import signal
import sys
import time
import traceback
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from subprocess import CalledProcessError
from types import FrameType

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from ...model.data import decode_data
from ...model.errors import InvalidEventError
from ...model.event import Event
from ...model.expiry import EXPIRY, has_expired
from ..models import converter_for
from .job import Handling

INTERRUPT = signal.SIGUSR2
"""Not the alarm, which handlers and test runners use for timeouts of their own."""

_ERROR_LETTERS, _TRACEBACK_LETTERS = 2000, 20_000
_STOP_STATUSES = {own for stop in (signal.SIGINT, signal.SIGTERM) for own in (-stop, 128 + stop)}


class Interrupted(SystemExit):
    """Raised in a handler whose time is up. Neither `except Exception` nor asyncio swallows it."""


class Refusal(Struct, array_like=True):
    """An event that the handler was not given, and that no later try could give it."""

    index: int
    error: str
    is_try: bool


class Outcome(Struct, array_like=True):
    error: str | None = None
    traceback: str = ""
    refusals: list[Refusal] = []
    was_interrupted: bool = False
    was_signalled: bool = False
    """Whether it was ended from outside, as by a signal that also stops its pool."""


class _Item(Struct, array_like=True):
    event: Event
    is_json: bool


_decode_order = msgspec.msgpack.Decoder(list[_Item]).decode


def encode_order(events: Sequence[Event]) -> bytes:
    items = [_Item(replace(e, data=bytes(e.data)), isinstance(e.data, Raw)) for e in events]
    return msgspec.msgpack.encode(items)


class Caller:
    """Calls the handler for each order, one at a time."""

    def __init__(self, handling: Handling) -> None:
        self._handling, self._convert = handling, converter_for(handling.model, handling.raw)
        self._can_be_interrupted = self._was_interrupted = False

    def on_interrupt(self, *_: object) -> None:
        """For `INTERRUPT`. One that comes between calls does nothing."""
        if self._can_be_interrupted:
            self._can_be_interrupted, self._was_interrupted = False, True
            raise Interrupted

    def call(self, order: bytes, caught: type[BaseException]) -> Outcome:
        """What is not an instance of `caught` goes on to whoever called this."""
        outcome, self._was_interrupted = Outcome(), False
        try:
            try:
                self._can_be_interrupted = True
                if (result := self.begin(order, outcome)) is not None:
                    import asyncio

                    asyncio.run(asyncio.wait_for(result, None))
            finally:
                self._can_be_interrupted = False
        except (caught, Interrupted) as error:
            blame(outcome, error)
        finally:
            flush_output()
        outcome.was_interrupted = self._was_interrupted
        return outcome

    def begin(self, order: bytes, outcome: Outcome) -> Awaitable[object] | None:
        """Returns what is left to await."""
        events = []
        for index, item in enumerate(_decode_order(order)):
            try:
                event = self._typed(item)
            except InvalidEventError as error:
                cause = _clean(str(error.__cause__ or error)[:_ERROR_LETTERS])
                outcome.refusals.append(Refusal(index, f"{error.code}: {cause}", True))
                continue
            if has_expired(event, time.time()):
                refusal = Refusal(index, f"it expired at {event.extensions[EXPIRY]}", False)
                outcome.refusals.append(refusal)
            else:
                events.append(event)
        if not events:
            return None
        return _rest_of(self._handling.handler(events if self._handling.takes_list else events[0]))

    def _typed(self, item: _Item) -> Event:
        event = item.event
        if item.is_json:
            event.data = (Raw if self._handling.raw or self._convert else decode_data)(event.data)
        return self._convert(event) if self._convert else event


def _rest_of(result: object) -> Awaitable[object] | None:
    if result is None:
        return None
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("the handler is a generator, so none of it has run")
    return result if inspect.isawaitable(result) else None


def flush_output() -> None:
    """What a handler printed must not be lost once its event counts as done."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()


def blame(outcome: Outcome, error: BaseException) -> None:
    """Says what went wrong, and where in the handler's own code."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_ERROR_LETTERS]
    frames = list(traceback.walk_tb(error.__traceback__))
    outer = [at for at, (frame, _) in enumerate(frames) if not _is_runtime(frame)]
    if outer:
        own = [at for at in outer if "-packages" not in frames[at][0].f_code.co_filename]
        frame, line = frames[own[-1] if own else outer[0]]
        text += f" ({os.path.basename(frame.f_code.co_filename)}:{line})"
        report = traceback.TracebackException.from_exception(error)
        del report.stack[: outer[0]]
        if isinstance(error, Interrupted) and frames[-1][0].f_globals is globals():
            report.stack.pop()
        outcome.traceback = _clean("".join(report.format()).rstrip()[-_TRACEBACK_LETTERS:])
    elif isinstance(error, CalledProcessError):
        outcome.was_signalled = error.returncode in _STOP_STATUSES
    outcome.error = _clean(text)


def _is_runtime(frame: FrameType) -> bool:
    """Whether it is ours, or the standard library's."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_library = frame.f_code.co_filename.startswith((os.path.dirname(os.__file__), "<frozen"))
    return package == "tidelog" or (package in sys.stdlib_module_names and is_library)


def _clean(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
