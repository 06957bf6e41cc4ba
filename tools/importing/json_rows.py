"""Rows from JSON Lines, and from JSON of any layout. Numbers keep the spelling that they had."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator

import msgspec

from ...model.data import TOO_DEEP
from .content import CHUNK_BYTES, Content
from .rows import MAX_ROW_BYTES, BadRowError, Rows, not_utf8, too_long

_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
# Only where a value ends is wanted, and `int` refuses very long numbers.
_scan = json.JSONDecoder(parse_int=len, parse_float=len).raw_decode
_TOKEN = re.compile(r"[^ \t\r\n]")
_UNFINISHED_TOKEN = re.compile(r"[-+.\w\\]*\Z")
_NON_FINITE = re.compile(rb"[:,\[]\s*-?(NaN|Infinity)\s*[,\]}]")


def is_json(text: bytes) -> bool:
    try:
        _check_syntax(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def read_json_lines(content: Content) -> Rows:
    for line, text in enumerate(content.lines(), 1):
        text = text.strip()
        if not text.isascii():
            # Files that were joined together keep their marks.
            text = text.removeprefix(BOM_UTF8)
        if text:
            yield line, _checked(line, text)


def read_json(content: Content) -> Rows:
    """Each value is a row, except that an array gives a row for each of its elements."""
    scanner = _Scanner(content.chunks())
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.row()
        elif not scanner.take("]"):
            yield scanner.row()
            while scanner.take(","):
                yield scanner.row()
            if not scanner.take("]"):
                found = f"{scanner.peek()!a} follows" if scanner.peek() else "the file ends"
                raise BadRowError(scanner.line, f"not JSON: {found} where , or ] should be.")


def _checked(line: int, text: bytes) -> bytes:
    try:
        if not text.isascii():
            text.decode()
        _check_syntax(text)
    except UnicodeDecodeError as error:
        raise not_utf8(line, error) from None
    except RecursionError:
        raise BadRowError(line, TOO_DEEP) from None
    except msgspec.DecodeError as error:
        if match := _NON_FINITE.search(text):
            cause = f"JSON has no {match[1].decode()}. Write null or a string."
        else:
            reason = str(error).removeprefix("JSON is malformed: ")
            cause = f"not JSON: {reason}, in {text.decode()!r:.60}."
        raise BadRowError(line, cause) from None
    return text


class _Scanner:
    """Cuts values out of a stream, holding little more than one at a time.

    The buffer is decoded as Latin-1, so that a chunk may end anywhere and bytes come back intact.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.line = 1
        self._chunks = chunks
        self._buffer = ""
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (token := _TOKEN.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(token.start())
        return token[0]

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def row(self) -> tuple[int, bytes]:
        self.peek()
        line, end = self.line, self._end_of_value()
        text = _checked(line, self._buffer[self._at : end].encode("latin-1"))
        self._advance(end)
        spans_lines = b"\n" in text or b"\r" in text
        return line, msgspec.json.format(text, indent=-1) if spans_lines else text

    def _end_of_value(self) -> int:
        while True:
            try:
                end = _scan(self._buffer, self._at)[1]
            except RecursionError:
                raise BadRowError(self.line, TOO_DEEP) from None
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or self._is_cut_at(error.pos)
                if not (may_go_on and self._read_more()):
                    raise self._malformed(error, is_cut=may_go_on) from None
            else:
                is_number = self._buffer[end - 1].isdigit()
                if not (is_number and self._is_cut_at(end) and self._read_more()):
                    return end

    def _is_cut_at(self, position: int) -> bool:
        return _UNFINISHED_TOKEN.match(self._buffer, position) is not None

    def _malformed(self, error: json.JSONDecodeError, is_cut: bool) -> BadRowError:
        if is_cut:
            return BadRowError(self.line, "not JSON: the file ends before this row does.")
        line = self.line + self._buffer.count("\n", self._at, error.pos)
        found = self._buffer[error.pos : error.pos + 30].encode("latin-1").decode(errors="replace")
        start = f", in the row that starts on line {self.line}" if line != self.line else ""
        return BadRowError(line, f"not JSON: {error.msg.removesuffix(' at')} at {found!r}{start}.")

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_BYTES:
            raise too_long(self.line)
        # A value is scanned again after each read, so reads must grow with it.
        wanted = held if held > 4 * CHUNK_BYTES else 1
        more = bytearray()
        while len(more) < wanted and (chunk := next(self._chunks, b"")):
            more += chunk
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more.decode("latin-1"), 0
        return bool(more)
