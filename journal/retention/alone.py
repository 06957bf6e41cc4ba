"""A `trim` with no node running, which does the reader's part itself."""

from ...model.state import JournalState
from ...model.steps import finish
from ..disk import Disk
from ..history.packing import Thinning, UnpackableError, pack
from ..history.plan import MOST_FILES
from ..journal import Journal
from ..replay import Replay
from .retention import Trimming
from .sweep import Sweeps


def trim_alone(disk: Disk, journal: Journal, replay: Replay, before_ms: int) -> Trimming:
    retention, history, sweeps = journal.retention, journal.history, Sweeps(replay)
    trimming = retention.trim(before_ms)
    while not trimming.is_done:
        replay.advance(journal.oldest_segment, journal.end)
        replay.relist()
        if sweep := retention.sweeper.next_sweep(journal.clock()):
            retention.on_swept(sweep, finish(sweeps.find(sweep)))
        else:
            files, needs_summary = journal.plan_packing((), MOST_FILES)
            summary = JournalState() if needs_summary else None
            try:
                thinning = Thinning(history.dropped, history.shed_by(files), journal.clock())
                finish(pack(disk, files, summary, thinning))
                journal.swap(files, summary)
            except UnpackableError as error:
                raise error.cause from None
            except OSError:
                if not retention.to_thin:
                    raise
                retention.on_thinning_failed(retention.to_thin)
        retention.apply(journal.clock(), is_due=True)
    return trimming
