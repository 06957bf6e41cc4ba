"""Reads history, or follows, and hands the events to a printer."""

import sys
import time
from contextlib import suppress
from itertools import islice
from typing import Any

from ...client import Bus, Subscription, TidelogError
from ...client.reading import BULK_EVENTS, LONGEST_POLL_S, make_filter
from ..common.terminal import say
from .printers import DataPrinter, Printer, TablePrinter

_MOST_COMPARED = 10_000


def make_printer(format: str, data_only: bool) -> Printer:
    if format == "csv":
        from .spreadsheet import CsvPrinter

        return CsvPrinter()
    return DataPrinter() if data_only else TablePrinter() if format == "table" else Printer()


def print_history(
    bus: Bus, channel: str, printer: Printer, limit: int | None, **selection: Any
) -> None:
    _show_warnings(selection)
    printer.print_all(islice(bus.read(channel, raw=True, **selection), limit))
    printer.finish()
    if limit != 0 and (not printer.count or "," in channel):
        _note_unknown(bus, channel)


def follow(
    bus: Bus,
    channel: str,
    printer: Printer,
    limit: int | None,
    timeout_s: float | None,
    consumer: str | None,
    **selection: Any,
) -> None:
    """Prints events as they come, until `limit` or the timeout. With none, until caught up."""
    _show_warnings(selection)
    subscription = bus.subscribe(channel, consumer=consumer, raw=True, **selection)
    if sys.stderr.isatty():  # In a script, a channel that is yet to begin is no surprise.
        _note_unknown(bus, channel)
    _follow(subscription, printer, limit, timeout_s, bool(consumer) and not printer.holds_back)
    printer.finish()
    if consumer and printer.holds_back:
        subscription.commit()


def _follow(
    subscription: Subscription,
    printer: Printer,
    limit: int | None,
    timeout_s: float | None,
    commits: bool,
) -> None:
    deadline, most = time.monotonic() + (timeout_s or 0.0), sys.maxsize if limit is None else limit
    committed, is_away = subscription.cursor, False
    while printer.count < most:
        try:
            wait_s = max(0.0, min(deadline - time.monotonic(), LONGEST_POLL_S))
            page = subscription.poll(min(most - printer.count, BULK_EVENTS), wait_s)
            (printer.print_all if limit == 1 else printer.print)(page.events)
            if commits and page.cursor != committed:
                subscription.commit(page.cursor)
                committed = page.cursor
        except TidelogError as error:
            if not error.retryable or printer.count == most or time.monotonic() >= deadline:
                raise
            if not is_away:
                say(f"waiting for the node: {error}")
            is_away = True
            continue
        is_away = False
        if time.monotonic() >= deadline and not (timeout_s is None and page.truncated):
            return


def _show_warnings(selection: dict[str, Any]) -> None:
    if selection["since"] is not None:
        import logging

        logging.basicConfig(format="warning: %(message)s")


def _note_unknown(bus: Bus, channel: str) -> None:
    with suppress(TidelogError):
        for pattern in make_filter(channel, None, None).patterns:
            if pattern != "*" and not any(bus.read(pattern, last=1, raw=True)):
                say(f"note: this node has no event on {pattern}.{_suggestion(bus, pattern)}")


def _suggestion(bus: Bus, pattern: str) -> str:
    from difflib import get_close_matches

    names = [own["name"] for own in bus.status()["channels"][:_MOST_COMPARED] if own["events"]]
    return "".join(f" Did you mean {own}?" for own in get_close_matches(pattern, names, 1))
