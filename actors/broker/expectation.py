"""`expect`: a publish that is stored only if a given event is still the last of its subject."""

from dataclasses import dataclass
from itertools import cycle

from ...model.batch import Entry, Stored
from ...model.columns import labels_of
from ...model.errors import ConflictError
from ...model.run import opened
from ...model.state import JournalState

LastSeqs = dict[str, dict[str | None, int]]
"""By channel: the last event that is delivered of each subject, and under None the last of all."""


@dataclass(slots=True, eq=False)
class Expectation:
    """Learns the last event from the reader, and of later ones from each commit."""

    channel: str
    subject: str | None
    """None is any subject."""
    expected: int
    last: int = 0

    def conflict(self, state: JournalState) -> ConflictError:
        about = "" if self.subject is None else f" about {self.subject!r:.80}"
        found = f"is {state.cursor(self.last)}" if self.last else "does not exist"
        return ConflictError(
            f"the last event of {self.channel}{about} {found}, so nothing was stored. "
            "Read again, and then decide."
        )


class Expectations:
    """Those that are not judged yet, by channel and subject."""

    def __init__(self) -> None:
        self._open: dict[str, dict[str | None, set[Expectation]]] = {}

    def add(self, expectation: Expectation) -> None:
        subjects = self._open.setdefault(expectation.channel, {})
        subjects.setdefault(expectation.subject, set()).add(expectation)

    def remove(self, expectation: Expectation) -> None:
        subjects = self._open[expectation.channel]
        subjects[expectation.subject].remove(expectation)
        if not subjects[expectation.subject]:
            del subjects[expectation.subject]
            if not subjects:
                del self._open[expectation.channel]

    def on_commit(self, stored: list[Stored]) -> None:
        latest: LastSeqs = {}
        for one in stored if self._open else ():
            if any(channel in self._open for channel in one.channels):
                note_last_seqs(one, latest)
        for channel, seqs in latest.items():
            for subject in self._open.get(channel, {}).keys() & seqs.keys():
                for expectation in self._open[channel][subject]:
                    expectation.last = seqs[subject]


def note_last_seqs(stored: Stored, latest: LastSeqs) -> None:
    if isinstance(inside := opened(stored), Entry):
        latest.setdefault(inside.batch.channel, {}).update(_last_seqs(inside))
        return
    labels, seqs = inside.labels, range(stored.seq, stored.last + 1)
    for seq, channel, subject in zip(seqs, cycle(labels.channel), cycle(labels.subject)):
        own = latest.setdefault(channel, {})
        own[subject] = own[None] = seq


def _last_seqs(entry: Entry) -> dict[str | None, int]:
    subjects, seqs = labels_of(entry.batch).subject, range(entry.seq, entry.last + 1)
    if entry.hidden:
        offsets = sorted(set(range(len(seqs))).difference(entry.hidden))
        lasts = {subjects[offset % len(subjects)]: seqs[offset] for offset in offsets}
        return lasts | {None: seqs[offsets[-1]]} if offsets else {}
    return dict(zip(subjects, seqs[-len(subjects) :], strict=True)) | {None: entry.last}
