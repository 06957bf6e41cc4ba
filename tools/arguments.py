"""Turns what was typed on a command line into an event's parts."""

from collections.abc import Iterable

import msgspec

from ..model.errors import InvalidEventError
from ..model.event import Extensions


def parse_data(text: str | None, as_text: bool) -> object:
    """JSON if it parses, kept as it was written; otherwise text."""
    if text is None or as_text:
        return text
    try:
        return msgspec.json.decode(text.encode(), type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return text


def parse_extensions(pairs: Iterable[str]) -> Extensions:
    extensions: Extensions = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidEventError(f"--ext takes NAME=VALUE, and {pair!r} has no '='.")
        extensions[name] = value
    return extensions
