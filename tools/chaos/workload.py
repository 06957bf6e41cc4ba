"""The clients of a run: publishers and live subscribers on every node, each in a thread."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager

from ...client import TidelogError
from .events import CHANNELS, delivery_of
from .history import Feed, NodeHistory, Publish, Violation, ViolationKind
from .member import Member
from .publisher import Publisher
from .subscriber import Subscriber

_PUBLISHERS_PER_NODE = 2
_LAGGARD_REST_S = 3.0


class Workload:
    def __init__(self, members: Iterable[Member], violations: list[Violation]) -> None:
        self._members, self._violations = list(members), violations
        self.ledger: list[Publish] = []
        self._feeds: dict[str, list[Feed]] = {}
        self._stop_publishing, self._stop_following = threading.Event(), threading.Event()
        self._publishing: list[Future[None]] = []
        self._following: list[Future[None]] = []

    def start(self, seed: int, threads: Executor) -> None:
        # Every subscription is open before the first publish, so each must equal a whole replay.
        subscribers = {
            member: (Subscriber(member, None, 0), Subscriber(member, CHANNELS[0], _LAGGARD_REST_S))
            for member in self._members
        }
        for member, (prompt, laggard) in subscribers.items():
            self._feeds[member.name] = [prompt.feed, laggard.feed]
            for subscriber in (prompt, laggard):
                task = threads.submit(self._run, member, subscriber.run, self._stop_following)
                self._following.append(task)
            for number in range(1, _PUBLISHERS_PER_NODE + 1):
                name = f"{member.name}p{number}"
                publisher = Publisher(name, member, seed, prompt.heard, self.ledger)
                task = threads.submit(self._run, member, publisher.run, self._stop_publishing)
                self._publishing.append(task)

    def stop_publishing(self) -> None:
        self._stop_publishing.set()
        for task in self._publishing:
            task.result()

    def histories(self) -> list[NodeHistory]:
        """Lets the subscribers catch up, then replays every node that can be read."""
        self._stop_following.set()
        for task in self._following:
            task.result()
        histories = []
        for member in self._members:
            with self._errors_noted(member):
                replay = [delivery_of(event) for event in member.bus.read("*")]
                histories.append(NodeHistory(member.name, replay, self._feeds[member.name]))
        return histories

    def abandon(self) -> None:
        self._stop_publishing.set()
        self._stop_following.set()

    def _run(
        self, member: Member, client: Callable[[threading.Event], None], stop: threading.Event
    ) -> None:
        with self._errors_noted(member):
            client(stop)

    @contextmanager
    def _errors_noted(self, member: Member) -> Iterator[None]:
        try:
            yield
        except TidelogError as error:
            detail = f"{error.code}: {error}"
            self._violations.append(Violation(ViolationKind.UNEXPECTED_ERROR, member.name, detail))
