"""What a node's owner has set for channels, by pattern, and what follows for one channel."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

from msgspec import Struct

from .filter import NAME_RULE, is_name, matches
from .limits import MAX_NUMBER, MAX_PATTERNS
from .routes import Routes
from .units import parse_duration, parse_size

Priority = Literal["high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)
"""The most urgent first."""

EVERYONE = "*"
NEAR = 1 / 4
"""A limit is near an event that has this share of it left."""

_CACHED_CHANNELS = 1 << 16
_LONGEST_AGE_S = 1e10


class Policy(Struct, frozen=True, omit_defaults=True):
    pattern: str
    priority: Priority | None = None
    age: float | None = None
    size: int | None = None
    latest: bool | None = None
    until_peer: tuple[str, ...] = ()
    until_consumer: tuple[str, ...] = ()


class Rule(Struct, frozen=True):
    """What all the policies that match a channel come to. Age is in seconds, and size in bytes."""

    priority: Priority = "normal"
    age: float | None = None
    size: int | None = None
    latest: bool = False
    until_peer: tuple[str, ...] = ()
    until_consumer: tuple[str, ...] = ()

    @property
    def waits(self) -> bool:
        return bool(self.until_peer or self.until_consumer)

    @property
    def spares(self) -> bool:
        """Whether the node's own retention has to leave some events alone."""
        return self.latest or self.waits

    @property
    def drops(self) -> bool:
        """Whether events go that the node's own retention would keep."""
        return self.latest or self.age is not None or self.size is not None


_NO_RULE = Rule()
_KEEPS_MORE: dict[str, Callable[[Any], Any]] = {
    "priority": lambda priority: -PRIORITIES.index(priority),
    "age": float,
    "size": int,
    "latest": lambda latest: not latest,
}


def rule_of(channel: str, policies: Sequence[Policy]) -> Rule:
    """Each field is from the pattern with the most literal characters, and a tie keeps more."""
    matching = [policy for policy in policies if matches(policy.pattern, channel)]
    if not matching:
        return _NO_RULE
    fields: dict[str, Any] = {}
    for name, keeps in _KEEPS_MORE.items():
        ranked = [
            (len(policy.pattern.replace("*", "")), keeps(value), value)
            for policy in matching
            if (value := getattr(policy, name)) is not None
        ]
        if ranked:
            fields[name] = max(ranked)[2]
    for name in ("until_peer", "until_consumer"):
        fields[name] = tuple(sorted({own for policy in matching for own in getattr(policy, name)}))
    return Rule(**fields)


def priorities_in_use(policies: Sequence[Policy]) -> list[Priority]:
    """The lanes of a link whose two sides have these policies between them."""
    in_use = {"normal", *(policy.priority for policy in policies)}
    return [priority for priority in PRIORITIES if priority in in_use]


def agreed_priority(channel: str, *sides: Sequence[Policy]) -> Priority:
    """A side that sets one wins, and the higher of two. Give only policies that set one."""
    rules = (rule_of(channel, policies) for policies in sides)
    given = (rule.priority for rule in rules if rule is not _NO_RULE)
    return min(given, key=PRIORITIES.index, default="normal")


class Rules:
    """Finds a channel's rule in a time that does not grow with the number of policies."""

    def __init__(self, policies: Sequence[Policy] = ()) -> None:
        self.policies = tuple(policies)
        self._routes = Routes[Policy]()
        for policy in policies:
            self._routes.add(policy, [policy.pattern])
        self.of = lru_cache(_CACHED_CHANNELS)(self._find)
        self.any_waits = any(p.until_peer or p.until_consumer for p in policies)
        self.any_spares = self.any_waits or any(p.latest for p in policies)
        self.any_drops = any(p.latest or p.age or p.size for p in policies)

    def _find(self, channel: str) -> Rule:
        return rule_of(channel, list(self._routes.near(channel)))


def parse_policy(pattern: str, fields: Mapping[str, object]) -> Policy:
    """From what was typed. Raises `ValueError` for a field that makes no sense."""
    parsed: dict[str, Any] = {}
    for name, value in fields.items():
        try:
            parsed[name] = _PARSERS[name](value)
        except ValueError as error:
            raise ValueError(f"its {name} {error}") from None
    return Policy(pattern, **parsed)


def _priority(value: object) -> object:
    if value not in PRIORITIES:
        raise ValueError("must be high, normal or low")
    return value


def _limit(parse: Callable[[object], float], most: float) -> Callable[[object], float]:
    def limit(value: object) -> float:
        try:
            parsed = parse(value)
        except ValueError as error:
            raise ValueError(f"cannot be read: {error}") from None
        if not parsed:
            raise ValueError("must be more than zero. To have no limit, give none")
        return min(parsed, most)

    return limit


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false, without quotes")
    return value


def _names(most_parts: int) -> Callable[[object], tuple[str, ...]]:
    def names(value: object) -> tuple[str, ...]:
        given = value if isinstance(value, list | tuple) else [value]
        if len(given) > MAX_PATTERNS:
            raise ValueError(f"has more than {MAX_PATTERNS} names. Use '*'")
        for name in given:
            parts = name.split("/", most_parts - 1) if isinstance(name, str) else [name]
            if name != EVERYONE and not all(map(is_name, parts)):
                raise ValueError(f"has {name!r:.220}, which is neither '*' nor {NAME_RULE}")
        return tuple(map(str, given))

    return names


_PARSERS: dict[str, Callable[[object], object]] = {
    "priority": _priority,
    "age": _limit(parse_duration, _LONGEST_AGE_S),
    "size": _limit(parse_size, MAX_NUMBER),
    "latest": _switch,
    "until_peer": _names(1),
    "until_consumer": _names(2),  # That of a remote client is CLIENT/NAME.
}
