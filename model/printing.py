"""JSON as it is printed: on one line, and safe to show on a terminal. Its value stays the same."""

import re
from codecs import iterdecode
from collections.abc import Iterator

from .limits import KIB
from .steps import STEP_BYTES, Steps

# JSON lets these stand unescaped in a string, but a terminal would obey them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
# Those beyond ASCII in UTF-8, by their first byte, which is far quicker to look for.
_ENCODED_CONTROLS = {
    0xC2: re.compile(b"\xc2[\x80-\x9f]"),
    0xE2: re.compile(b"\xe2(?:\x80[\xa8-\xae]|\x81[\xa6-\xa9])"),
}
_PART_BYTES = 2 * KIB


def printed(json: bytes) -> bytes:
    # In JSON, a line break can only be white space between tokens.
    line = json.replace(b"\n", b" ").replace(b"\r", b" ")
    if line.isascii() and b"\x7f" not in line:
        return line
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", line.decode()).encode()


def printed_parts(json: memoryview) -> Iterator[bytes]:
    """The same, a step's worth at a time."""
    slices = (bytes(json[at : at + _PART_BYTES]) for at in range(0, len(json), _PART_BYTES))
    return (printed(text.encode()) for text in iterdecode(slices, "utf-8", "replace"))


def is_printed_as_is(json: bytes) -> bool:
    if 0x0A in json or 0x0D in json or 0x7F in json:
        return False
    return json.isascii() or not any(
        lead in json and controls.search(json) for lead, controls in _ENCODED_CONTROLS.items()
    )


def is_all_printed_as_is(json: bytes) -> Steps[bool]:
    """The same, for JSON of any length."""
    for at in range(0, len(json), STEP_BYTES):
        if not is_printed_as_is(json[at : at + STEP_BYTES + 2]):  # A character may lie across two.
            return False
        yield
    return True
