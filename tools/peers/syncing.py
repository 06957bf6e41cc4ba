"""`tidelog sync`, with a bar that shows how much is still to cross, and for how long."""

import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from ...client import Bus, TidelogError
from ...model.units import counted
from ..common.terminal import progress_bar, say

_REFRESH_S = 0.5
_NAMED = 5


def sync(bus: Bus, peer: str | None, timeout_s: float) -> None:
    done = threading.Event()
    with progress_bar("syncing") as show:
        threading.Thread(target=_watch, args=(bus, peer, show, done), daemon=True).start()
        try:
            outcome = bus.sync(peer, timeout_s)
        finally:
            done.set()
    say(f"level with {', '.join(outcome['level'])}")
    if outcome["unshared"]:
        say(f"warning: not shared, so not copied: {', '.join(outcome['unshared'])}")
    status, missing = bus.status(channels=False), Counter[str]()
    for hole in status["holes"]:
        origin = hole.get("origin_name") or hole["origin"]
        missing[f"{hole['channel']} from {origin}"] += hole["events"]
    if missing:
        events = counted(missing.total(), "event")
        say(f"warning: no peer that was reached still has {events}: {_most_of(missing)}")
    level = set(outcome["level"])
    lacking = [own for own in status["peers"] if own["name"] in level and own.get("holes")]
    for own in lacking[:_NAMED]:
        lacked = _most_of(Counter(own["holes"]))
        say(f"warning: {own['name']} lacks events that this node cannot send: {lacked}")
    if lacking[_NAMED:]:
        say(f"warning: so do {len(lacking) - _NAMED:,} more. See `tidelog status --json`.")


def _most_of(events: Counter[str]) -> str:
    named = [f"{count:,} of {what}" for what, count in events.most_common(_NAMED)]
    return ", ".join([*named, "and more"] if len(events) > _NAMED else named)


def _watch(
    bus: Bus,
    name: str | None,
    show: Callable[[float, float | None, str], None],
    done: threading.Event,
) -> None:
    most, told = 0, set[str]()
    while not done.wait(_REFRESH_S):
        with suppress(TidelogError):
            listed = bus.status(channels=False)["peers"]
            peers = [peer for peer in listed if name in (None, peer["name"])]
            for peer in peers:
                if peer["held_by_budget"] and peer["name"] not in told:
                    told.add(peer["name"])
                    say(f"waiting for {peer['name']}: {peer['problem']}")
            left = sum((peer["behind"] or 0) + (peer["unsent"] or 0) for peer in peers)
            away = ", ".join(peer["name"] for peer in peers if not peer["connected"])
            most = max(most, left)
            note = f"waiting for {away}" if away else f"{left:,} to go"
            # Learning the total counts as a step, so that the first page already gives a speed.
            show(most and most + 1 - left, most + 1 if most else None, note)
