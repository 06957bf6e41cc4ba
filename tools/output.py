"""`tidelog read`: events to standard output."""

import sys
import time
from collections.abc import Iterable
from itertools import islice

from ..client import Event, Subscription, TidelogError
from ..client.reading import BULK_EVENTS, LONGEST_POLL_S
from ..model.cloudevents import json_line, to_json
from .terminal import printable, say


def show_warnings() -> None:
    import logging

    logging.basicConfig(format="warning: %(message)s")


def print_events(events: Iterable[Event], limit: int | None, data_only: bool) -> int:
    """Returns how many it printed."""
    write, count = sys.stdout.buffer.write, 0
    for event in islice(events, limit):
        write((_payload(event) if data_only else to_json(event)) + b"\n")
        count += 1
    sys.stdout.flush()
    return count


def _payload(event: Event) -> bytes:
    if not isinstance(event.data, bytes):
        return json_line(event.data)
    if sys.stdout.isatty():
        return printable(event.data.decode(errors="backslashreplace")).encode()
    return event.data


def follow(
    subscription: Subscription,
    limit: int | None,
    timeout_s: float | None,
    data_only: bool,
    commits: bool,
) -> None:
    """Prints events as they come, until `limit` or the timeout. With none, until caught up."""
    deadline = time.monotonic() + (timeout_s or 0.0)
    left = sys.maxsize if limit is None else limit
    committed, is_away = subscription.cursor, False
    while left:
        try:
            wait_s = max(0.0, min(deadline - time.monotonic(), LONGEST_POLL_S))
            page = subscription.poll(min(left, BULK_EVENTS), wait_s)
            left -= print_events(page.events, None, data_only)
            if commits and page.cursor != committed:
                subscription.commit(page.cursor)
                committed = page.cursor
        except TidelogError as error:
            if not error.retryable or not left or time.monotonic() >= deadline:
                raise
            if not is_away:
                say(f"waiting for the node: {error}")
            is_away = True
            continue
        is_away = False
        if time.monotonic() >= deadline and not (timeout_s is None and page.truncated):
            return
