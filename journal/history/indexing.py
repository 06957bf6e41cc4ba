"""Brings the index up to the last pack. This is also how it is rebuilt."""

from contextlib import closing, suppress

from ...model.errors import JournalCorruptError, UnsupportedError
from ...model.limits import MIB
from ...model.steps import Steps, parts
from ..replay import Replay
from .index import BadSheetError, posting
from .keys import UNKNOWN, keys_of

_SHEET_POSTINGS = 100_000
_STALE_PER_KEPT, _SLACK_BYTES = 4, MIB
"""Postings of dropped events stay until most of what was indexed is gone."""


def update_index(replay: Replay) -> Steps[None]:
    """A full disk only leaves the index behind, and searches slower."""
    replay.relist()
    index = replay.index()
    index.has_shrunk = False
    kept_bytes = replay.thinned_bytes()
    if kept_bytes is not None and index.run_bytes > _STALE_PER_KEPT * kept_bytes + _SLACK_BYTES:
        index.clear()
    try:
        while (yield from _add_sheet(replay)):
            with suppress(BadSheetError):
                yield from index.merge()
        with suppress(BadSheetError):
            yield from index.merge()
    except OSError:
        index.remove_others()


def _add_sheet(replay: Replay) -> Steps[bool]:
    """Returns whether there was anything to add."""
    index, postings, run_bytes = replay.index(), list[int](), 0
    after = last = index.last
    with closing(replay.packed_runs(after)) as packed:
        for pack, runs, number in packed:
            try:
                with pack.opened(runs, number) as run:
                    keys = list(keys_of(run))
                run_bytes += len(run.run.events)
            except (JournalCorruptError, UnsupportedError):
                keys = [UNKNOWN]
            seq, last = max(runs.seqs[number], after + 1), runs.lasts[number]
            for part in parts(keys):
                postings += [posting(key, seq) for key in part]
                yield
            if len(postings) >= _SHEET_POSTINGS:
                break
    if last == after:
        return False
    yield from index.add(after, last, replay.stamp_at(last) or 0, postings, run_bytes)
    return index.last != after
