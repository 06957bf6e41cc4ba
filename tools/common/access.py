"""How a command reaches a journal: through the node if that runs, and else by its files."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from ...actors.supervisor.audit_log import AuditLog
from ...client.driver import Driver
from ...client.protocol import Conversation, Flow, Reply
from ...journal.clock import Uptime
from ...journal.disk import LocalDisk
from ...journal.journal import Journal
from ...journal.mark_and_fence import MARK
from ...journal.replay import Replay
from ...model.audit import Audit
from ...model.errors import InvalidConfigError, JournalWriteFailedError
from ...model.settings import Settings
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.envelope import Body
from ...transport.sockets.targets import Local

T = TypeVar("T")

_TIMEOUT_S = 30.0


@contextmanager
def if_stopped(directory: NodeDirectory, needs_journal: bool = True) -> Iterator[bool]:
    """Yields whether the node is stopped, and if so keeps it from starting."""
    directory.require()
    if needs_journal and not (directory.has_journal() or (directory.path / MARK).exists()):
        raise InvalidConfigError(f"dir: no node has run in {directory.path}, so it has no journal.")
    lock = directory.lock()
    if lock is None:
        yield False
        return
    held = [lock, directory.succeed("writer"), directory.succeed("broker")]
    try:
        yield True
    finally:
        for fd in held:
            os.close(fd)


def disk_of(directory: NodeDirectory) -> LocalDisk:
    return LocalDisk(directory.path, directory.as_owner())


@contextmanager
def open_journal(directory: NodeDirectory) -> Iterator[Journal]:
    with open_audit(directory) as audit:
        try:
            disk, uptime = disk_of(directory), Uptime.of_this_machine()
            with closing(Journal(disk, Settings(), uptime, audit)) as journal:
                journal.settle()
                yield journal
        except OSError as error:
            raise JournalWriteFailedError(f"the journal cannot be written: {error}.") from None


def open_replay(directory: NodeDirectory, journal: Journal) -> Replay:
    """It follows the journal's drops, and with `advance` its files."""
    replay = Replay(disk_of(directory))
    replay.dropped = journal.history.dropped
    replay.advance(journal.oldest_segment, journal.end)
    return replay


@contextmanager
def open_audit(directory: NodeDirectory) -> Iterator[Audit]:
    with directory.as_owner(), closing(AuditLog(directory.audit_file, directory.log_file)) as log:
        yield log.add


def ask(directory: NodeDirectory, request: Body, kind: type[Reply]) -> Reply:
    return converse(directory, lambda conversation: conversation.request(request, kind))


def converse(directory: NodeDirectory, flow: Callable[[Conversation], Flow[T]]) -> T:
    with closing(Driver(Local(directory))) as driver:
        return driver.run(flow(Conversation(_TIMEOUT_S, time.monotonic)))
