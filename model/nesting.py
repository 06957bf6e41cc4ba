"""How deep and how long JSON text is, told from its brackets without parsing it."""

from collections.abc import Iterator
from itertools import accumulate, compress

from .errors import InvalidEventError
from .limits import MAX_JSON_DEPTH
from .steps import STEP_ITEMS, Steps, parts

_DEPTH_CHANGE = dict(zip(b"[{]},", (1, 1, -1, -1, 0), strict=True))
TOO_DEEP = f"data is nested more than {MAX_JSON_DEPTH} levels deep. Flatten it, or send bytes."


def check_depth(text: bytes) -> Steps[None]:
    """Refuses JSON that a reader could not parse without running out of stack."""
    if text.count(b"[") + text.count(b"{") <= MAX_JSON_DEPTH:
        return
    depth = 0
    for brackets in _outside_strings(text, b"[]{}"):
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, brackets), initial=depth))
        if max(depths) > MAX_JSON_DEPTH:
            raise InvalidEventError(TOO_DEEP)
        depth = depths[-1]
        yield


def has_more_items(array: bytes, most: int) -> Steps[bool]:
    """Tells without splitting it, which takes forty times the memory of a list of digits."""
    depth = commas = 0
    for marks in _outside_strings(array, b"[]{},"):
        depths = list(accumulate(map(_DEPTH_CHANGE.__getitem__, marks), initial=depth))
        commas += list(compress(depths, map(ord(",").__eq__, marks))).count(1)
        if commas >= most:
            return True
        depth = depths[-1]
        yield
    return False


def _outside_strings(text: bytes, marks: bytes) -> Iterator[bytes]:
    """Those of `marks` that stand outside strings, some at a time."""
    others = bytes(set(range(256)).difference(marks + b'"'))
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, others)
    in_string = 0
    for part in parts(structure, 16 * STEP_ITEMS):
        pieces = bytes(part).split(b'"')
        yield b"".join(pieces[in_string::2])
        in_string = (in_string + len(pieces) - 1) % 2
