"""The product's sizes and intervals, scaled down so that a few dozen events meet them all."""

from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def small_history(seed):
    """Packs have several runs, packing takes several turns, and the state log is soon rewritten."""
    constants = {
        "actors.reader.background._SLICE_STEPS": (3, 200)[seed % 2],
        "actors.broker.upkeep._INTERVAL_S": 0.25,
        "actors.link.backfill._FIRST_PAGE": (400, 128_000)[seed % 2],
        "actors.link.backfill._FIRST_OLD_PAGE": (400, 128_000)[seed % 2],
        "actors.link.backfill._SMALL_PAGE": 400,
        "actors.link.lane._STALE_EVENTS": 5,
        "actors.link.pages._ROWS_BYTES": (100, 300, 2048)[seed % 3],
        "actors.link.serving._FEW_SPANS": (0, 0, 0, 8)[seed % 4],
        "actors.link.serving.FIRST_SPANS": 1,
        "actors.link.first_offer._GROWTH": 2,
        "actors.writer.packing._RETRY_S": 0.3,
        "journal.history.index._PAGE_POSTINGS": (16, 64)[seed % 2],
        "journal.state_log._SLACK_BYTES": 0,
        "model.peer_run._FEWEST_EVENTS": 2,
        "model.run.MAX_TABLE_EVENTS": 8,
        "model.run_maker.MAX_TABLE_EVENTS": 8,
        "model.run_maker._RUN_BYTES": 4000,
        "model.run_maker._SMALL_EVENTS": (2, 3, 3)[seed % 3],
    }
    if seed % 5 < 2:  # Every link that has dropped is fragile.
        constants["actors.link.lane.Lane.has_opened"] = False
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(mock.patch(f"tidelog.{name}", value))
        yield
