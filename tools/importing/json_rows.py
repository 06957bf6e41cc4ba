"""Rows from JSON Lines, and from JSON of any layout. Numbers keep the spelling that they had."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator

import msgspec

from ...model.data import TOO_DEEP
from .content import CHUNK_BYTES, Content, LongLineError
from .rows import MAX_ROW_BYTES, BadRowError, Rows, not_utf8, too_long

_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode
_TOKEN = re.compile(rb"[^ \t\r\n]")
_COMPLAINT = re.compile(r"JSON is malformed: (.*) \(byte (\d+)\)")
_TRAILING = "trailing characters"
_NON_FINITE = re.compile(rb"[:,\[]\s*-?(NaN|Infinity)\s*[,\]}]")
_NON_FINITE_WORD = re.compile(rb"NaN|Infinity")


def is_json(text: bytes) -> bool:
    try:
        _check_syntax(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def read_json_lines(content: Content) -> Rows:
    line = 0
    try:
        for line, text in enumerate(content.lines(), 1):
            text = text.strip()
            if not text.isascii():
                # Files that were joined together keep their marks.
                text = text.removeprefix(BOM_UTF8)
            if text:
                yield line, _checked(line, text)
    except LongLineError:
        raise too_long(line + 1) from None


def read_json(content: Content) -> Rows:
    """Each value is a row, except that an array gives a row for each of its elements."""
    scanner = _Scanner(content.chunks())
    while scanner.peek():
        if not scanner.take("["):
            yield scanner.row()
        elif not scanner.take("]"):
            yield scanner.row()
            while scanner.take(","):
                if scanner.peek() == "]":
                    raise BadRowError(scanner.line, "not JSON: trailing comma in array.")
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
            cause = _no_such_number(match[1])
        else:
            reason = str(error).removeprefix("JSON is malformed: ")
            cause = f"not JSON: {reason}, in {text[:240].decode(errors='replace')!r:.60}."
        raise BadRowError(line, cause) from None
    return text


def _no_such_number(word: bytes) -> str:
    return f"JSON has no {word.decode()}. Write null or a string."


class _Scanner:
    """Cuts values out of a stream, holding little more than one at a time.

    A value is never built, because as objects it can take thirty times the memory of its text.
    msgspec skips over it, and says where it ends by complaining of what follows.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.line = 1
        self._chunks = chunks
        self._buffer = bytearray()
        self._at = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (token := _TOKEN.search(self._buffer, self._at)):
            self._advance(len(self._buffer))
            if not self._read_more():
                return ""
        self._advance(token.start())
        return chr(self._buffer[self._at])

    def take(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def row(self) -> tuple[int, bytes]:
        """The value that `peek` or `take` has just looked at."""
        line, end = self.line, self._end_of_value()
        text = _checked(line, bytes(memoryview(self._buffer)[self._at : end]).rstrip())
        self._advance(end)
        if len(text) > CHUNK_BYTES:
            self._drop_what_was_read()
        spans_lines = b"\n" in text or b"\r" in text
        return line, msgspec.json.format(text, indent=-1) if spans_lines else text

    def _end_of_value(self) -> int:
        """Or of the white space after it."""
        while True:
            complaint, at = self._skip()
            if at < len(self._buffer):
                if complaint != _TRAILING:
                    raise self._malformed(complaint, at)
                return at
            may_go_on = complaint or self._buffer[-1:].isdigit()
            if not (may_go_on and self._read_more()):
                if complaint:
                    raise BadRowError(self.line, "not JSON: the file ends before this row does.")
                return at

    def _skip(self) -> tuple[str, int]:
        """What keeps the rest of the buffer from being one value, if anything does, and where."""
        try:
            _check_syntax(memoryview(self._buffer)[self._at :])
        except RecursionError:
            raise BadRowError(self.line, TOO_DEEP) from None
        except msgspec.DecodeError as error:
            if not (found := _COMPLAINT.match(str(error))):
                return str(error), len(self._buffer)
            # For this one complaint, the byte that is named is the one after.
            return found[1], self._at + int(found[2]) - (found[1] == _TRAILING)
        return "", len(self._buffer)

    def _malformed(self, complaint: str, at: int) -> BadRowError:
        line = self.line + self._buffer.count(b"\n", self._at, at)
        if word := _NON_FINITE_WORD.match(self._buffer, at):
            return BadRowError(line, _no_such_number(bytes(word[0])))
        found = self._buffer[at : at + 30].decode(errors="replace")
        start = f", in the row that starts on line {self.line}" if line != self.line else ""
        return BadRowError(line, f"not JSON: {complaint} at {found!r}{start}.")

    def _advance(self, to: int) -> None:
        self.line += self._buffer.count(b"\n", self._at, to)
        self._at = to

    def _drop_what_was_read(self) -> None:
        del self._buffer[: self._at]
        self._at = 0

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_BYTES:
            raise too_long(self.line)
        # A value is scanned again after each read, so reads must grow with it.
        goal = min(2 * held, MAX_ROW_BYTES) if held > 4 * CHUNK_BYTES else held
        if not (chunk := next(self._chunks, b"")):
            return False
        self._drop_what_was_read()
        self._buffer += chunk
        while len(self._buffer) < goal and (chunk := next(self._chunks, b"")):
            self._buffer += chunk
        return True
