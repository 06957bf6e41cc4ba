"""`expect`: a publish that is stored only if a given event is still the last of its subject."""

from collections.abc import Callable, Iterable

from ...model.batch import Change, Entry
from ...model.cursor import OLDEST
from ...model.errors import ConflictError, InvalidEventError
from ...model.filter import Filter
from ...model.paging import matching_offsets
from ...model.payload import Payload
from ...model.state import JournalState
from ...transport.messages.client import Failure
from .draft import Draft


class Expectation:
    """Learns the last event from the reader, and of later ones from each commit."""

    def __init__(self, channel: str, payload: Payload, expect: str, state: JournalState) -> None:
        if len(set(payload.subject)) > 1:
            raise InvalidEventError("with expect, all events of a batch must have one subject.")
        self.filter = Filter(channel, (), payload.subject[0])
        self.expected = 0 if expect == OLDEST else state.resolve(expect)
        self.last = 0

    def last_after(self, changes: Iterable[Change]) -> int:
        last = self.last
        for change in changes:
            if isinstance(change, Entry) and (offsets := matching_offsets(change, self.filter)):
                last = change.seq + offsets[-1]
        return last

    def judge(self, draft: Draft) -> Callable[[], Failure] | Failure | None:
        """None if the expectation holds. A conflict with this very group shares its fate."""
        last, state, subject = (
            self.last_after(draft.changes),
            draft.committed.state,
            self.filter.subject,
        )
        if last == self.expected:
            return None

        def conflict() -> Failure:
            about = "" if subject is None else f" about {subject!r:.80}"
            found = f"is {state.cursor(last)}" if last else "does not exist"
            message = (
                f"the last event of {self.filter.channel}{about} {found}, so nothing was stored."
            )
            return Failure.of(ConflictError(f"{message} Read again, and then decide."))

        return conflict if last > state.head else conflict()
