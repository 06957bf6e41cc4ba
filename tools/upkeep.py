"""`verify`, `repair`, `backup` and `trim`: through the node if it runs, else on its files."""

import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from ..actors.audit_log import AuditLog
from ..client.driver import Driver
from ..client.protocol import Conversation, Reply
from ..journal import repair as repairing
from ..journal import verify as verifying
from ..journal.backup import copy_journal
from ..journal.clock import Uptime
from ..journal.disk import LocalDisk
from ..journal.journal import Journal
from ..journal.notes import MARK
from ..journal.segment import list_segments, segment_name
from ..model.audit import Audit, AuditRecord
from ..model.errors import InvalidConfigError, JournalWriteFailedError
from ..model.settings import Settings
from ..model.units import format_size
from ..transport.connection import Local
from ..transport.directory import NodeDirectory, replace_file
from ..transport.envelope import Body
from ..transport.internal import CommitMark, GetCommitMark
from ..transport.messages import Done, Trim
from .terminal import progress_bar, say

_TIMEOUT_S = 30.0
_FAULTS_SHOWN = 20


def verify(directory: NodeDirectory) -> str:
    with _if_stopped(directory) as stopped, _progress("verifying") as progress:
        committed = None if stopped else _ask(directory, GetCommitMark(), CommitMark).end
        findings = verifying.verify(LocalDisk(directory.path), committed, progress)
    if findings.faults:
        for fault in findings.faults[1:_FAULTS_SHOWN]:
            say(f"also damaged: {str(fault).partition('. Restore')[0]}")
        raise findings.faults[0]
    size = format_size(findings.bytes)
    return f"ok: {findings.events:,} events in {findings.segments:,} segments ({size})"


def repair(directory: NodeDirectory) -> list[str]:
    disk = LocalDisk(directory.path)
    with _if_stopped(directory) as stopped, _progress("repairing") as progress:
        if not stopped:
            raise InvalidConfigError("dir: the node is running. Run `tidelog stop` first.")
        if not verifying.verify(disk, None, progress).faults:
            return ["nothing is damaged"]
        outcome = repairing.repair(disk, progress)
        lost = sum(gap.last - gap.first + 1 for gap in outcome.gaps)
        summary = f"repaired the journal; {lost:,} events are lost to damage"
        if outcome.kept_undecided:
            summary += (
                "; the last write was kept, though with the fence lost it may be a rejected one"
            )
        with _audit(directory) as audit:
            audit(AuditRecord("repaired", summary, {"events": lost}))
    lines = [f"set damaged bytes aside in {disk.describe(name)}" for name in outcome.set_aside]
    return [*lines, summary + (". Peers that hold them will send them again." if lost else "")]


def backup(directory: NodeDirectory, target: NodeDirectory) -> str:
    with target.usable():
        if target.path.exists() and os.listdir(target.path):
            raise InvalidConfigError(f"dest: {target.path} is not empty. Name a new directory.")
    with _if_stopped(directory) as stopped, _progress("copying") as progress:
        if stopped:
            with _open_journal(directory) as journal:
                committed = journal.end
        else:
            committed = _ask(directory, GetCommitMark(), CommitMark).end
        target.create()
        size = copy_journal(LocalDisk(directory.path), LocalDisk(target.path), committed, progress)
        for original in (directory.config_file, directory.key_file):
            with suppress(FileNotFoundError):
                replace_file(target.path / original.name, original.read_bytes())
    return f"copied {format_size(size)} to {target.path}. It holds the node's secret key."


def trim(directory: NodeDirectory, before: float) -> str:
    before_ms = int(before * 1000)
    with _if_stopped(directory) as stopped:
        sizes = _segment_sizes(directory)
        if stopped:
            with _open_journal(directory) as journal:
                journal.trim(before_ms)
        else:
            _ask(directory, Trim(before_ms), Done)
    removed = [size for path, size in sizes.items() if not path.exists()]
    if not removed:
        return "removed nothing: only whole segments go, and the oldest has later events"
    return f"removed {len(removed):,} segments ({format_size(sum(removed))})"


def _segment_sizes(directory: NodeDirectory) -> dict[Path, int]:
    sizes = {}
    for number in list_segments(LocalDisk(directory.path)):
        with suppress(FileNotFoundError):
            path = directory.path / segment_name(number)
            sizes[path] = path.stat().st_size
    return sizes


@contextmanager
def _if_stopped(directory: NodeDirectory) -> Iterator[bool]:
    """Yields whether the node is stopped, and if so keeps it from starting."""
    directory.require()
    if not (directory.has_journal() or (directory.path / MARK).exists()):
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


@contextmanager
def _open_journal(directory: NodeDirectory) -> Iterator[Journal]:
    with _audit(directory) as audit:
        try:
            disk, uptime = LocalDisk(directory.path), Uptime.of_this_machine()
            with closing(Journal(disk, Settings(), uptime, audit)) as journal:
                journal.settle()
                yield journal
        except OSError as error:
            raise JournalWriteFailedError(f"the journal cannot be written: {error}.") from None


@contextmanager
def _audit(directory: NodeDirectory) -> Iterator[Audit]:
    with closing(AuditLog(directory.audit_file, directory.log_file)) as log:
        yield log.add


@contextmanager
def _progress(label: str) -> Iterator[verifying.Progress]:
    with progress_bar(label) as show:
        yield lambda done, total: show(done, total, f"segment {done + 1:,} of {total:,}")


def _ask(directory: NodeDirectory, request: Body, kind: type[Reply]) -> Reply:
    flow = Conversation(_TIMEOUT_S, time.monotonic).request(request, kind)
    with closing(Driver(Local(directory))) as driver:
        return driver.run(flow)
