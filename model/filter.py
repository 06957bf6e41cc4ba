"""Names, patterns, and the one filter that live delivery and replay share."""

import re
from collections.abc import Iterable

from msgspec import Struct

from .errors import InvalidEventError, TooLargeError
from .limits import (
    MAX_ATTRIBUTE_LENGTH,
    MAX_FILTER_LENGTH,
    MAX_FILTER_WILDCARDS,
    MAX_NAME_LENGTH,
    MAX_PATTERNS,
)

_NAME = re.compile(rf"[A-Za-z0-9.-][A-Za-z0-9._-]{{0,{MAX_NAME_LENGTH - 1}}}")
NAME_RULE = f"up to {MAX_NAME_LENGTH} letters, digits, '.', '-' and '_', not starting with '_'"


def is_name(text: object) -> bool:
    """Whether `text` can name a channel, a peer, a client or a consumer."""
    return isinstance(text, str) and _NAME.fullmatch(text) is not None


def is_channel_pattern(text: object) -> bool:
    return isinstance(text, str) and is_name(text.replace("*", "x"))


def check_channel(channel: str) -> None:
    if not is_name(channel):
        raise InvalidEventError(f"{channel!r:.220} is not a channel name. Use {NAME_RULE}.")


def matches(pattern: str, text: str) -> bool:
    """`*` matches any run of characters. Takes linear time, whatever the pattern."""
    if "*" not in pattern:
        return pattern == text
    prefix, *middle, suffix = pattern.split("*")
    start, end = len(prefix), len(text) - len(suffix)
    if start > end or not text.startswith(prefix) or not text.endswith(suffix):
        return False
    for part in middle:
        start = text.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


def matches_any(patterns: Iterable[str], text: str) -> bool:
    return any(matches(pattern, text) for pattern in patterns)


def is_among(channels: str, channel: str) -> bool:
    """Whether `channel` is among `channels`, as a filter writes them."""
    if "," in channels:
        return matches_any(channels.split(","), channel)
    return matches(channels, channel)


def may_overlap(one: str, other: str) -> bool:
    """Whether some channel matches both patterns."""
    if "*" not in one or "*" not in other:
        return matches(one, other) or matches(other, one)
    ours, theirs = one.split("*"), other.split("*")
    return (ours[0].startswith(theirs[0]) or theirs[0].startswith(ours[0])) and (
        ours[-1].endswith(theirs[-1]) or theirs[-1].endswith(ours[-1])
    )


class Filter(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Selects events. No `types` means any type, and no `subject` any subject."""

    channel: str
    """A name or a pattern, or several with commas between them."""
    types: tuple[str, ...] = ()
    subject: str | None = None
    within: tuple[str, ...] | None = None
    """For a remote client, the channel patterns that it was granted. For a bridge, its own."""

    @property
    def patterns(self) -> list[str]:
        return self.channel.split(",")

    @property
    def is_one_channel(self) -> bool:
        return "*" not in self.channel and "," not in self.channel

    def check(self) -> None:
        patterns = self.patterns if isinstance(self.channel, str) else [self.channel]
        for kind, count in (("channels", len(patterns)), ("types", len(self.types))):
            if count > MAX_PATTERNS:
                raise InvalidEventError(f"a filter takes at most {MAX_PATTERNS} {kind}. Use '*'.")
        for pattern in patterns:
            if not is_channel_pattern(pattern):
                raise InvalidEventError(
                    f"{pattern!r:.220} is not a channel name or pattern. "
                    f"Use {NAME_RULE}, and '*' for any run of characters."
                )
        for text in self.types if self.subject is None else (*self.types, self.subject):
            if not isinstance(text, str) or not 0 < len(text) <= MAX_ATTRIBUTE_LENGTH:
                raise InvalidEventError(
                    f"cannot filter by {text!r:.80}: "
                    f"a type or subject is text of 1 to {MAX_ATTRIBUTE_LENGTH} characters."
                )
        if self.types and (
            sum(map(len, self.types)) > MAX_FILTER_LENGTH or self.wildcards() > MAX_FILTER_WILDCARDS
        ):
            raise TooLargeError(
                f"a filter's types hold at most {MAX_FILTER_LENGTH:,} characters in all, "
                f"{MAX_FILTER_WILDCARDS:,} of them '*'. Use fewer or shorter patterns."
            )

    def wildcards(self) -> int:
        return "".join(self.types).count("*")

    def cost(self) -> int:
        """About how many comparisons it takes to test one type."""
        return 1 + len(self.types) + self.wildcards()

    def size(self) -> int:
        """About as many bytes as it takes in memory."""
        texts = self.channel, self.subject or "", *self.types, *(self.within or ())
        return sum(map(len, texts)) + 64 * len(texts)

    def covers(self, channel: str) -> bool:
        return is_among(self.channel, channel) and (
            self.within is None or matches_any(self.within, channel)
        )
