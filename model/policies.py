"""What a node's owner has set for channels, by pattern."""

from collections.abc import Sequence
from typing import Literal, get_args

from msgspec import Struct

from .filter import matches

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
"""The most urgent first."""


class Policy(Struct, frozen=True):
    pattern: str
    priority: Priority | None = None


def priority_of(channel: str, policies: Sequence[Policy]) -> Priority | None:
    """From the matching pattern with the most literal characters. Of two, the higher wins."""
    ranked = [
        (policy.pattern.count("*") - len(policy.pattern), PRIORITIES.index(policy.priority))
        for policy in policies
        if policy.priority and matches(policy.pattern, channel)
    ]
    return PRIORITIES[min(ranked)[1]] if ranked else None
