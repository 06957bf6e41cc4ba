"""What each side asks of a link, and what binds both."""

from collections.abc import Sequence
from typing import Annotated, Self

from msgspec import Meta, Struct

from .filter import may_overlap
from .grants import Peer
from .limits import MAX_NUMBER, MAX_POLICIES
from .policies import Policy, Priority, agreed_priority, priorities_in_use
from .units import format_duration, format_exact_size, parse_duration, parse_size

DEFAULT_PING_S = 3.0
MAX_BUDGETS = 8

_SHORTEST_S, _DAY_S, _YEAR_S = 0.1, 86_400, 366 * 86_400
_LEAST_BUDGET = 1000


class Budget(Struct, frozen=True, array_like=True):
    size: Annotated[int, Meta(ge=_LEAST_BUDGET, le=MAX_NUMBER)]
    period_s: Annotated[float, Meta(ge=_SHORTEST_S, le=_YEAR_S)]

    @classmethod
    def parse(cls, text: str) -> Self:
        size, _, period = (part.strip() for part in text.partition("/"))
        try:
            budget = cls(parse_size(size), float(parse_duration("1" * period.isalpha() + period)))
        except ValueError:
            raise ValueError(f"{text!r} is not a budget such as 50MB/30d or 20kB/s") from None
        if not _LEAST_BUDGET <= budget.size <= MAX_NUMBER:
            raise ValueError(f"a budget is at least 1kB. For 300B/s, write 3kB/10s, not {text!r}")
        if not _SHORTEST_S <= budget.period_s <= _YEAR_S:
            raise ValueError(f"the time in a budget is from 100ms to 366d, which {text!r} is not")
        return budget

    def __str__(self) -> str:
        return f"{format_exact_size(self.size)} in {format_duration(self.period_s)}"


class Terms(Struct, frozen=True, array_like=True):
    """One side's. None leaves a choice to the other."""

    ping_s: Annotated[float, Meta(ge=_SHORTEST_S, le=_DAY_S)] | None = None
    linger_s: Annotated[float, Meta(ge=0, le=_DAY_S)] | None = None
    budgets: Annotated[tuple[Budget, ...], Meta(max_length=MAX_BUDGETS)] = ()
    policies: Annotated[tuple[Policy, ...], Meta(max_length=MAX_POLICIES)] = ()
    """Those that set a priority for a channel that the link may carry."""

    @classmethod
    def of(cls, peer: Peer, policies: Sequence[Policy] = ()) -> Self:
        """Raises `ValueError` for a flag that makes no sense."""
        if len(peer.budget) > MAX_BUDGETS:
            raise ValueError(f"it has more than {MAX_BUDGETS} budgets")
        granted = {*peer.send, *peer.receive}
        return cls(
            _seconds("ping", peer.ping, _SHORTEST_S),
            _seconds("linger", peer.linger, 0),
            tuple(map(Budget.parse, peer.budget)),
            tuple(
                Policy(policy.pattern, policy.priority)
                for policy in policies
                if policy.priority and any(may_overlap(policy.pattern, own) for own in granted)
            ),
        )

    def flags(self) -> list[str]:
        """Those that were given."""
        given = self.ping_s, self.linger_s, self.budgets, self.policies
        names = "--ping", "--linger", "--budget", "--priority"
        return [name for name, value in zip(names, given) if value]


def _seconds(name: str, value: str | float | None, least_s: float) -> float | None:
    if value is None:
        return None
    if not least_s <= (seconds := float(parse_duration(value))) <= _DAY_S:
        raise ValueError(f"{name} is from {format_duration(least_s)} to 1d")
    return seconds


class Agreement:
    """Both sides work out the same."""

    def __init__(self, ours: Terms, theirs: Terms) -> None:
        self.ours, self.theirs = ours, theirs
        self.ping_s = max(ours.ping_s or 0, theirs.ping_s or 0) or DEFAULT_PING_S
        self.linger_s = max(ours.linger_s or 0, theirs.linger_s or 0)
        self.budgets = tuple(dict.fromkeys(ours.budgets + theirs.budgets))
        self.priorities = priorities_in_use(ours.policies + theirs.policies)

    def priority(self, channel: str) -> Priority:
        return agreed_priority(channel, self.ours.policies, self.theirs.policies)
