"""`verify`, `repair`, `backup` and `trim`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...journal import repair as repairing
from ...journal import verify as verifying
from ...journal.backup import copy_journal
from ...journal.retention.alone import trim_alone
from ...model.audit import AuditRecord
from ...model.errors import InvalidConfigError
from ...model.status import Trimmed
from ...model.units import counted, format_size, format_time, to_the_second
from ...transport.directory import in_force
from ...transport.directory.config import load_roster
from ...transport.directory.edits import set_settings
from ...transport.directory.layout import NodeDirectory, replace_file
from ...transport.messages.client import Done, Trim
from ...transport.messages.internal.broker import CommittedEnd, GetCommittedEnd
from ..common.access import ask, disk_of, if_stopped, open_audit, open_journal, open_replay
from ..common.terminal import progress_bar, say

_FAULTS_SHOWN = 20


def verify(directory: NodeDirectory) -> str:
    with if_stopped(directory) as stopped, _progress("verifying") as progress:
        committed = None if stopped else ask(directory, GetCommittedEnd(), CommittedEnd).end
        findings = verifying.verify(disk_of(directory), committed, progress)
    if findings.faults:
        for fault in findings.faults[1:_FAULTS_SHOWN]:
            say(f"also damaged: {str(fault).partition('. Restore')[0]}")
        raise findings.faults[0]
    events, segments = counted(findings.events, "event"), counted(findings.segments, "segment")
    return f"ok: {events} in {segments} ({format_size(findings.bytes)})"


def repair(directory: NodeDirectory) -> list[str]:
    disk = disk_of(directory)
    with if_stopped(directory) as stopped, _progress("repairing") as progress:
        if not stopped:
            raise InvalidConfigError("dir: the node is running. Run `tidelog stop` first.")
        if not verifying.verify(disk, None, progress).faults:
            return ["nothing is damaged"]
        outcome = repairing.repair(disk, progress)
        lost = sum(gap.last - gap.first + 1 for gap in outcome.gaps)
        summary = f"repaired the journal; the damage cost {counted(lost, 'event')}"
        if outcome.kept_undecided:
            summary += (
                "; the last write was kept, though with the fence lost it may be a rejected one"
            )
        if outcome.lost_state:
            summary += "; with the state log lost, consumers and the catalog may be missing or old"
        with open_audit(directory) as audit:
            audit(AuditRecord("repaired", summary, {"events": lost}))
    lines = [f"set damaged bytes aside in {disk.describe(name)}" for name in outcome.set_aside]
    return [*lines, summary + (". Peers that hold them will send them again." if lost else "")]


def backup(directory: NodeDirectory, target: NodeDirectory) -> str:
    with target.usable():
        if target.path.exists() and os.listdir(target.path):
            raise InvalidConfigError(f"dest: {target.path} is not empty. Name a new directory.")
    with if_stopped(directory) as stopped, _progress("copying") as progress:
        if stopped:
            with open_journal(directory) as journal:
                committed = journal.end
        else:
            committed = ask(directory, GetCommittedEnd(), CommittedEnd).end
        # The copy has the same owner, unless only root can write in that place.
        with directory.as_owner(), suppress(OSError):
            target.path.mkdir(0o700, parents=True)
        target.create()
        size = copy_journal(disk_of(directory), disk_of(target), committed, progress)
        for original in (directory.config_file, directory.key_file):
            with suppress(FileNotFoundError):
                with directory.as_owner():
                    content = original.read_bytes()
                with target.as_owner():
                    replace_file(target.path / original.name, content)
    with suppress(InvalidConfigError):  # A file with an error is copied as it is.
        if unsaved := in_force.unsaved(directory):
            set_settings(target, unsaved)
    with target.as_owner():
        replace_file(target.backup_file, f"{to_the_second(format_time(time.time()))}\n".encode())
    return f"copied {format_size(size)} to {target.path}. It holds the node's secret key."


def trim(directory: NodeDirectory, before: float) -> Iterator[str]:
    before_ms = int(before * 1000)
    trimmed: Trimmed | None
    with if_stopped(directory) as stopped:
        if stopped:
            with open_journal(directory) as journal:
                journal.retention.configure(load_roster(directory))
                replay = open_replay(directory, journal)
                trimmed = trim_alone(disk_of(directory), journal, replay, before_ms).outcome()
        else:
            trimmed = ask(directory, Trim(before_ms), Done).trimmed
    if trimmed is None:
        yield "trimmed"
        return
    size = format_size(trimmed.bytes)
    if trimmed.segments and not trimmed.spared:
        yield f"removed {counted(trimmed.segments, 'segment')} ({size})"
    elif trimmed.segments or trimmed.events:
        yield f"removed {counted(trimmed.events, 'event')} ({size})"
    elif trimmed.spared:
        yield "removed nothing"
    else:
        yield "removed nothing: only whole files go, and the oldest has later events"
    if trimmed.spared:
        yield f"kept what the policies of these channels spare: {', '.join(trimmed.spared)}"
    if trimmed.losers:
        yield f"warning: removed events that these had not taken: {', '.join(trimmed.losers)}"


@contextmanager
def _progress(label: str) -> Iterator[verifying.Progress]:
    with progress_bar(label) as show:
        yield lambda done, total: show(done, total, f"segment {done + 1:,} of {total:,}")
