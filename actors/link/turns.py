"""Peers that offer the same events take turns, so that an event crosses to a node about once."""

from collections.abc import Sequence

from .backfill import TURN_S, Backfill

LONGEST_WAIT_S = 5 * TURN_S


def turn_at(backfill: Backfill, rivals: Sequence[Backfill]) -> float:
    """When every other peer's claim on what `backfill` would bring will have lapsed."""
    claims = [0.0]
    for rival in rivals:
        if not rival.is_slow:
            asks = (asked for asked in rival.asks if asked.ask.wanted.overlaps(backfill.wanted))
            claims += (asked.asked_at + TURN_S for asked in asks)
        if (pushed_at := rival.pushed_since(backfill.wanted)) is not None:
            claims.append(pushed_at + TURN_S)
    return max(claims)


def must_give_way(holder: Backfill, rivals: Sequence[Backfill], now: float) -> bool:
    """By asking ahead, it would keep the turn for ever."""
    return bool(holder.asks) and any(
        rival.is_due(now)
        and not (rival.asks or rival.is_slow)
        and rival.wanted.overlaps(holder.wanted)
        for rival in rivals
    )
