"""The clients of a run: publishers, subscribers and a consumer on every node, each in a thread."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress

from ...client import (
    CursorExpiredError,
    JournalWriteTimeoutError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from .channels import ALARMS, END, KEPT, KEPT_CHANNELS, LOGS, STATE
from .events import delivery_of
from .history import Delivery, Feed, NodeHistory, PolicyHistory, Publish, Violation, ViolationKind
from .member import PATIENCE_S, Member
from .pager import Pager
from .publisher import PolicyPublisher, Publisher
from .subscriber import Subscriber

_PUBLISHERS_PER_NODE = 3
_LAGGARD_REST_S = 3.0
_POLL_S = 0.2


class Workload:
    def __init__(self, members: Iterable[Member], violations: list[Violation]) -> None:
        self._members, self._violations = list(members), violations
        self.ledger: list[Publish] = []
        """Of the channels that are kept whole."""
        self.policy_ledger: list[Publish] = []
        self._pagers: dict[str, Pager] = {}
        self._feeds: dict[str, list[Feed]] = {}
        self._stop_publishing, self._stop_following = threading.Event(), threading.Event()
        self._publishing: list[Future[None]] = []
        self._following: list[Future[None]] = []

    def start(self, seed: int, threads: Executor) -> None:
        # Every subscription is open before the first publish, so each must equal a whole replay.
        subscribers = {
            member: (
                Subscriber(member, None, 0),
                Subscriber(member, KEPT_CHANNELS[0], _LAGGARD_REST_S),
            )
            for member in self._members
        }
        self._pagers = {member.name: Pager(member) for member in self._members}
        for member, (prompt, laggard) in subscribers.items():
            self._feeds[member.name] = [prompt.feed, laggard.feed]
            for subscriber in (prompt, laggard, self._pagers[member.name]):
                self._following.append(threads.submit(self._follow, member, subscriber.run))
            *names, last = (f"{member.name}p{n}" for n in range(1, _PUBLISHERS_PER_NODE + 1))
            publishers = [Publisher(n, member, seed, prompt.heard, self.ledger) for n in names]
            publishers.append(PolicyPublisher(last, member, seed, {}, self.policy_ledger))
            for publisher in publishers:
                self._publishing.append(threads.submit(self._publish, member, publisher))

    def stop_publishing(self) -> None:
        self._stop_publishing.set()
        for task in self._publishing:
            task.result()

    def stop_following(self) -> None:
        """Lets the subscribers and the consumers catch up."""
        self._stop_following.set()
        for task in self._following:
            task.result()

    def policy_histories(self) -> list[PolicyHistory]:
        """Waits for retention to pass all that the run published, on each node that is up."""
        for member in self._up():
            with self._errors_noted(member):
                member.patient_bus.publish(END, None, subject=f"{member.name}/end")
        deadline, histories = time.monotonic() + PATIENCE_S, []
        for member in self._up():
            with self._errors_noted(member):
                while (left := _read(member, ALARMS, LOGS, END)) and time.monotonic() < deadline:
                    time.sleep(_POLL_S)
                left += _read(member, STATE)
                events = member.patient_bus.latest(STATE)
                latest = {subject: str(event.data) for subject, event in events.items()}
                paged = self._pagers[member.name].deliveries
                histories.append(PolicyHistory(member.name, member.peers, paged, left, latest))
        return histories

    def histories(self) -> list[NodeHistory]:
        """Replays every node that is up."""
        histories = []
        for member in self._up():
            with self._errors_noted(member):
                replay = [delivery_of(event) for event in member.patient_bus.read(KEPT)]
                histories.append(NodeHistory(member.name, replay, self._feeds[member.name]))
        return histories

    def abandon(self) -> None:
        self._stop_publishing.set()
        self._stop_following.set()

    def _up(self) -> list[Member]:
        """One that is down fails the run, so there is no need to wait for it."""
        return [member for member in self._members if member.node and not member.has_quit()]

    def _publish(self, member: Member, publisher: Publisher) -> None:
        with self._errors_noted(member):
            publisher.run(self._stop_publishing)

    def _follow(self, member: Member, run: Callable[[threading.Event], None]) -> None:
        """Once told to stop, `run` gives up at its first timeout. A busy node gets more tries."""
        deadline = None
        with self._errors_noted(member):
            while True:
                try:
                    return run(self._stop_following)
                except (NodeUnavailableError, JournalWriteTimeoutError, OutcomeUnknownError):
                    deadline = deadline or time.monotonic() + PATIENCE_S
                    if time.monotonic() > deadline or member not in self._up():
                        raise

    @contextmanager
    def _errors_noted(self, member: Member) -> Iterator[None]:
        try:
            yield
        except TidelogError as error:
            detail = f"{error.code}: {error}"
            self._violations.append(Violation(ViolationKind.UNEXPECTED_ERROR, member.name, detail))


def _read(member: Member, *channels: str) -> list[Delivery]:
    bus = member.patient_bus
    while True:
        with suppress(CursorExpiredError):  # Retention overtook the reading.
            return [delivery_of(event) for own in channels for event in bus.read(own)]
