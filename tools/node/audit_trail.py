"""`tidelog audit`: the records in the files, then those that are still waiting for the disk."""

import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from ...client.driver import Driver
from ...client.protocol import Conversation
from ...model.errors import NodeUnavailableError
from ...transport.directory.layout import NodeDirectory
from ...transport.messages.client import AuditLines, GetAudit
from ...transport.sockets.targets import Local

_FOLLOW_INTERVAL_S = 0.2
_REMEMBERED_LINES = 4000
_RECENT_BYTES = 1 << 16


def audit_records(directory: NodeDirectory, follow: bool = False) -> Iterator[msgspec.Raw]:
    directory.require()
    offsets: dict[int, int] = {}
    recent: deque[bytes] = deque(maxlen=_REMEMBERED_LINES)
    while True:
        # Asked first: a record that leaves the ring meanwhile is then found in the file.
        waiting = _unwritten(directory)
        seen = set(recent)
        for line in [*_new_lines(directory, offsets), *waiting]:
            if line not in seen and _is_record(line):
                seen.add(line)
                recent.append(line)
                yield msgspec.Raw(line)
        if not follow:
            return
        time.sleep(_FOLLOW_INTERVAL_S)


def recent_records(directory: NodeDirectory, count: int) -> list[msgspec.Raw]:
    """The last few, without reading the whole file."""
    waiting, lines = _unwritten(directory), []
    with suppress(OSError), open(directory.audit_file, "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _RECENT_BYTES))
        lines = file.read().splitlines()
    records = filter(_is_record, list(dict.fromkeys(lines + waiting))[-count:])
    return list(map(msgspec.Raw, records))


def _unwritten(directory: NodeDirectory) -> list[bytes]:
    if directory.is_locked():
        flow = Conversation(1.0, time.monotonic).request(GetAudit(), AuditLines, to="supervisor")
        with suppress(NodeUnavailableError):
            return [line.encode() for line in Driver(Local(directory)).run(flow).lines]
    return []


def _new_lines(directory: NodeDirectory, offsets: dict[int, int]) -> Iterator[bytes]:
    """`offsets` is by inode, which follows a file through its rotation."""
    before = offsets.copy()
    offsets.clear()
    for path in (f"{directory.audit_file}.1", directory.audit_file):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            inode = os.fstat(file.fileno()).st_ino
            start = file.seek(before.get(inode, 0))
            complete = b"".join(file.read().rpartition(b"\n")[:2])
            offsets[inode] = start + len(complete)
            yield from (line.lstrip(b"\0") for line in complete.splitlines())


def _is_record(line: bytes) -> bool:
    try:
        return "kind" in msgspec.json.decode(line, type=dict)
    except (msgspec.DecodeError, UnicodeError):
        return False
