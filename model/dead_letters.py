"""An event as it is kept in `dead.NAME`, and the way back to the event."""

import re

from msgspec.structs import replace

from .event import Event, Extensions
from .filter import Filter, matches_any
from .limits import MAX_ATTRIBUTE_LENGTH

ERROR, ATTEMPTS, FROM_CHANNEL = "error", "attempts", "fromchannel"
FROM_BRIDGE = "frombridge"

_AGAIN = re.compile(r";again=[0-9]+$")
_LONGEST_AGAIN = 32


def make_letter(event: Event, error: str, attempts: int, names_channel: bool) -> Event:
    """It keeps the event's id, so setting that aside twice is a duplicate.

    Ids are unique only within a channel, so where several meet, its source `names_channel`.
    """
    why: Extensions = {ERROR: error, ATTEMPTS: attempts, FROM_CHANNEL: event.channel}
    letter = replace(event, extensions=event.extensions | why)
    if names_channel:
        letter.source = f"{event.channel}/{event.source}"[:MAX_ATTRIBUTE_LENGTH]
    return letter


def following(letter: Event, seq: int) -> Event:
    """The same letter, made no duplicate of an earlier one that has the number `seq`."""
    source = str(letter.source)[: MAX_ATTRIBUTE_LENGTH - _LONGEST_AGAIN]
    return replace(letter, source=f"{source};again={seq}")


def revive(letter: Event, filter: Filter) -> Event:
    """The event as its handler first saw it, but for `cursor` and `origin`."""
    extensions = dict(letter.extensions)
    channel, source = str(extensions.get(FROM_CHANNEL)), _AGAIN.sub("", str(letter.source))
    for name in (ERROR, ATTEMPTS, FROM_CHANNEL):
        extensions.pop(name, None)
    if not filter.is_one_channel:
        source = source.removeprefix(f"{channel}/")
    return replace(letter, channel=channel, source=source, extensions=extensions)


def is_for(letter: Event, filter: Filter) -> bool:
    """Whether a pool with this filter could have set it aside. Others can write there too."""
    channel = letter.extensions.get(FROM_CHANNEL)
    return (
        isinstance(channel, str)
        and filter.covers(channel)
        and (not filter.types or matches_any(filter.types, letter.type))
        and filter.subject in (None, letter.subject)
    )
