"""A pack: a header, runs, and a list of them. It stands for sealed segments, and never changes.

Each run is a record with its own checksum, so damage to one costs that run alone.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self
from zlib import crc32

from msgspec import structs

from ...model.batch import Run
from ...model.errors import JournalCorruptError
from ...model.files import FileName, Header
from ...model.limits import MIB
from ...model.run import BadRunError, OpenRun
from ..disk import Disk, File
from ..files import MissingFileError, corrupt
from ..record import BadRecordError, Body, RunList, encode_group, read_records
from ..tail.segment import FORMAT_VERSION, Segment, check_format

_MAGIC = b"TIDEPACK"
_FIELDS = struct.Struct("<8sIQQQqdQQqQQQd")
HEADER_BYTES = _FIELDS.size + 4
_SYNC_BYTES = MIB
"""A publish's own sync waits for whatever else the file system has to write."""


def pack_salt(name: FileName) -> int:
    return crc32(struct.pack("<QQ", name.first, name.last))


class Pack:
    """An open pack whose header is valid."""

    def __init__(self, disk: Disk, name: FileName, path: str | None = None) -> None:
        self._disk, self.name, self._path = disk, name, path or name.path
        self.salt = pack_salt(name)
        try:
            self.file = disk.open(self._path)
        except FileNotFoundError:
            raise MissingFileError.of(disk, name) from None
        try:
            self._read_header()
        except BaseException:
            self.file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()

    def _read_header(self) -> None:
        data = self.file.read(0, HEADER_BYTES)
        if data[_FIELDS.size :] != crc32(data[: _FIELDS.size]).to_bytes(4, "little"):
            raise self.corrupt(0, "the pack's header is damaged")
        _, version, *values = _FIELDS.unpack_from(data)
        check_format(self._disk, self._path, version)
        self.header = Header(*values[:5])
        last: int = values[5]
        self.last_seq: int = values[6]
        self.arrival_ms: int = values[7]
        self.list_offset: int = values[8]
        self.size: int = values[9]
        self.shed: int = values[10]
        self.made_s: float = values[11]
        if (self.header.number, last) != (self.name.first, self.name.last):
            raise self.corrupt(0, f"the file holds segments {self.header.number} to {last}")

    def run_list(self) -> RunList:
        body = self._body(self.list_offset, self.size)
        if not isinstance(body, RunList):
            raise self.corrupt(self.list_offset, "the list of runs is missing")
        return body

    def run(self, runs: RunList, number: int) -> Run:
        offset = runs.offsets[number]
        is_last = number + 1 == len(runs.offsets)
        body = self._body(offset, self.list_offset if is_last else runs.offsets[number + 1])
        if not isinstance(body, Run) or (body.seq, body.last) != (
            runs.seqs[number],
            runs.lasts[number],
        ):
            raise self.corrupt(offset, "this is not the run that is listed")
        return body

    @contextmanager
    def opened(self, runs: RunList, number: int) -> Iterator[OpenRun]:
        try:
            yield OpenRun(self.run(runs, number))
        except BadRunError as error:
            raise self.corrupt(runs.offsets[number], error.fault) from None

    def _body(self, start: int, end: int) -> Body | None:
        try:
            record = next(read_records(self.file, self.salt, start, end), None)
        except BadRecordError:
            raise self.corrupt(start, "a record is damaged or cut short") from None
        return record.body if record else None

    def corrupt(self, offset: int, what: str) -> JournalCorruptError:
        return corrupt(self._disk, self._path, offset, what)


def open_file(disk: Disk, name: FileName) -> Pack | Segment:
    return Pack(disk, name) if name.is_pack else Segment(disk, name.first)


class PackWriter:
    """Fills an empty file."""

    def __init__(self, file: File, name: FileName) -> None:
        self._file, self._name, self._salt = file, name, pack_salt(name)
        self._runs = RunList()
        self._end = self._synced = HEADER_BYTES

    def add(self, run: Run, arrival_ms: int) -> None:
        runs = self._runs
        runs.offsets.append(self._end)
        runs.seqs.append(run.seq)
        runs.lasts.append(run.last)
        runs.arrivals_ms.append(arrival_ms)
        runs.digest_bytes.append(len(run.id_digests))
        self._write(run)
        if self._end - self._synced > _SYNC_BYTES:
            self._file.sync()
            self._synced = self._end

    def finish(self, header: Header, last_seq: int, shed: int = 0, made_s: float = 0.0) -> None:
        list_offset = self._end
        self._write(self._runs)
        own = self._name.last, last_seq, max(self._runs.arrivals_ms, default=0)
        fields = _FIELDS.pack(
            _MAGIC,
            FORMAT_VERSION,
            *structs.astuple(header),
            *own,
            list_offset,
            self._end,
            shed,
            made_s,
        )
        self._file.write(0, fields + crc32(fields).to_bytes(4, "little"))
        self._file.sync()

    def _write(self, body: Run | RunList) -> None:
        record = encode_group([body], 0, self._salt, self._end)
        self._file.write(self._end, record)
        self._end += len(record)
