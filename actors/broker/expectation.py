"""`expect`: a publish that is stored only if a given event is still the last of its subject."""

from dataclasses import dataclass

from ...model.batch import Entry
from ...model.columns import labels_of
from ...model.errors import ConflictError
from ...model.state import JournalState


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

    def on_commit(self, entries: list[Entry]) -> None:
        latest: dict[str, dict[str | None, int]] = {}
        for entry in entries if self._open else ():
            if entry.batch.channel in self._open:
                latest.setdefault(entry.batch.channel, {}).update(last_seqs(entry))
        for channel, seqs in latest.items():
            for subject in self._open[channel].keys() & seqs.keys():
                for expectation in self._open[channel][subject]:
                    expectation.last = seqs[subject]


def last_seqs(entry: Entry) -> dict[str | None, int]:
    """The last event that `entry` delivers of each subject, and under None the last of all."""
    subjects, seqs = labels_of(entry.batch).subject, range(entry.seq, entry.last + 1)
    if entry.hidden:
        offsets = sorted(set(range(len(seqs))).difference(entry.hidden))
        lasts = {subjects[offset % len(subjects)]: seqs[offset] for offset in offsets}
        return lasts | {None: seqs[offsets[-1]]} if offsets else {}
    return dict(zip(subjects, seqs[-len(subjects) :], strict=True)) | {None: entry.last}
