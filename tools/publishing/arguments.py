"""Turns what was typed on a command line into an event."""

from collections.abc import Iterable
from typing import Any

import msgspec

from ...model.errors import InvalidEventError
from ...model.event import DEFAULT_TYPE, Event, Extensions


def make_event(
    data: str | None, text: bool, type: str | None, ext: Iterable[str], **attributes: Any
) -> Event:
    type = DEFAULT_TYPE if type is None else type
    return Event(_data(data, text), type=type, extensions=_extensions(ext), **attributes)


def _data(text: str | None, as_text: bool) -> object:
    """JSON if it parses, kept as it was written; otherwise text."""
    if text is None or as_text:
        return text
    try:
        return msgspec.json.decode(text.encode(), type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return text


def _extensions(pairs: Iterable[str]) -> Extensions:
    extensions: Extensions = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidEventError(f"--ext takes NAME=VALUE, and {pair!r} has no '='.")
        extensions[name] = value
    return extensions
