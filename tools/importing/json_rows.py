"""Rows from JSON Lines, and from JSON of any layout. Numbers keep the spelling that they had.

A value is never built, because as objects it can take thirty times the memory of its text.
msgspec skips over it, and says where it ends by complaining of what follows.
"""

import re
from codecs import BOM_UTF8

import msgspec

from ...model.nesting import TOO_DEEP
from .content import CHUNK_BYTES, Content
from .options import Options
from .rows import MAX_ROW_BYTES, BadRowError, Rejects, Rows, not_text, too_long

_skip = msgspec.json.Decoder(msgspec.Raw).decode
_SPACE = re.compile(rb"[ \t\r\n]+")
_NON_FINITE = re.compile(rb"NaN|Infinity")
_PLACE = re.compile(r"\(byte (\d+)\)")
# What was last seen of the array whose elements are the rows, and what a mark makes of that.
_MOVES = {("", "["): "[", ("[", "]"): "", ("row", ","): ",", ("row", "]"): ""}


def is_json(text: bytes) -> bool:
    """Or would be, but for a NaN inside it."""
    return not _scan(text[:1] + _NON_FINITE.sub(b"0", text[1:]))[0]


def read_json_lines(content: Content, options: Options, rejects: Rejects) -> Rows:
    for line, written in enumerate(content.lines(), content.first_line):
        if len(written) > MAX_ROW_BYTES:
            raise too_long(line)
        # Files that were joined together keep their marks.
        if text := written.strip().removeprefix(BOM_UTF8):
            if fault := not_text(text) or _scan(text)[0]:
                rejects.add(BadRowError(line, fault), text)
            else:
                yield line, text, text


def read_json(content: Content, options: Options, rejects: Rejects) -> Rows:
    """Each value is a row, except that an array gives a row for each of its elements."""
    buffer, line, seen = bytearray(), content.first_line, ""
    while buffer or _read_more(buffer, content, line):
        mark = chr(buffer[0])
        if space := _SPACE.match(buffer):
            size = space.end()
        elif (seen, mark) in _MOVES:
            size, seen = 1, _MOVES[seen, mark]
        elif seen == "row":
            raise BadRowError(line, f"not JSON: {mark!a} follows where , or ] should be.")
        elif (seen, mark) == (",", "]"):
            raise BadRowError(line, "not JSON: trailing comma in array.")
        else:
            size, seen = _end_of_value(buffer, content, line), "row" if seen else ""
            text = bytes(memoryview(buffer)[:size]).rstrip()
            if b"\n" in text or b"\r" in text:
                text = msgspec.json.format(text, indent=-1)
            if fault := not_text(text):
                rejects.add(BadRowError(line, fault), text)
            else:
                yield line, text, text
        line += buffer.count(b"\n", 0, size)
        del buffer[:size]
    if seen:
        raise BadRowError(line, "not JSON: the file ends before its array does.")


def _end_of_value(buffer: bytearray, content: Content, line: int) -> int:
    fault, at = _scan(buffer)
    while at == len(buffer) and (fault or buffer[-1:].isdigit()):
        if not _read_more(buffer, content, line):
            break
        fault, at = _scan(buffer)
    if not fault or fault.startswith("not JSON: trailing characters"):
        return at
    if at == len(buffer):
        raise BadRowError(line, "not JSON: the file ends before this row does.")
    cause = f"{fault} Mend it, or see --skip-rows, and --format jsonl with --rejects."
    raise BadRowError(line + buffer.count(b"\n", 0, at), not_text(buffer[:at]) or cause)


def _read_more(buffer: bytearray, content: Content, line: int) -> bool:
    if (held := len(buffer)) > MAX_ROW_BYTES:
        raise too_long(line)
    # A value is scanned again after each read, so reads must grow with it.
    goal = min(2 * held, MAX_ROW_BYTES) if held > 4 * CHUNK_BYTES else held
    while len(buffer) <= goal and (chunk := content.read(CHUNK_BYTES)):
        buffer += chunk
    return len(buffer) > held


def _scan(text: bytes | bytearray) -> tuple[str, int]:
    """What keeps `text` from being one value, if anything does, and where."""
    try:
        _skip(text)
    except RecursionError:
        return TOO_DEEP, 0
    except msgspec.DecodeError as error:
        reason, *place = _PLACE.split(str(error).removeprefix("JSON is malformed: "))
        if not place:
            return "not JSON: the line ends before its value does.", len(text)
        # For this one complaint, the byte that is named is the one after.
        at = int(place[0]) - reason.startswith("trailing characters")
        if reason.startswith("invalid") and (word := _NON_FINITE.match(text, at)):
            return f"JSON has no {word[0].decode()}. Write null or a string.", at
        return f"not JSON: {reason}at {text[at : at + 30].decode(errors='replace')!r}.", at
    return "", len(text)
