"""The clients of a box, and all that they were told. They live outside it, through every cut."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from support import wait_for
from support.releases import OURS
from tidelog.client import (
    CursorExpiredError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
)
from tidelog.tools.chaos.channels import ALARMS, KEPT, LOGS, PAGER, STATE
from tidelog.tools.chaos.checker import check
from tidelog.tools.chaos.events import delivery_of
from tidelog.tools.chaos.history import (
    NodeHistory,
    Outcome,
    PolicyHistory,
    Violation,
    ViolationKind,
)
from tidelog.tools.chaos.member import PATIENCE_S
from tidelog.tools.chaos.policy_checker import check_policies
from tidelog.tools.chaos.publisher import PolicyPublisher, Publisher
from tidelog.tools.chaos.subscriber import Subscriber

_PUBLISHERS = 3
_POLL_S = 0.1


class ForgetfulPager:
    """It asks the node for its place before each page, so a commit that was lost shows."""

    def __init__(self, bus):
        self._bus, self._uncommitted = bus, set()
        self.deliveries = []
        """Only an event that came again after its commit is here twice."""

    def run(self, stop):
        while not stop.wait(_POLL_S):
            try:
                self.take_page(self._bus)
            except TidelogError as error:
                if not (error.retryable or isinstance(error, OutcomeUnknownError)):
                    raise

    def take_page(self, bus):
        subscription = bus.subscribe(ALARMS, consumer=PAGER)
        page = [delivery_of(event) for event in subscription.poll(1000, _POLL_S).events]
        self.deliveries += [it for it in page if it not in self._uncommitted]
        self._uncommitted.update(page)
        subscription.commit()
        self._uncommitted.difference_update(page)
        return page


class Clients:
    def __init__(self, box, seed):
        self._box = box
        self.ledger, self.policy_ledger = [], []
        self._subscriber, self._pager = Subscriber(box, None, 0), ForgetfulPager(box.bus)
        self._publishers = [
            Publisher(f"p{n}", box, seed, {}, self.ledger) for n in range(_PUBLISHERS)
        ]
        self._policy_publisher = PolicyPublisher("q", box, seed, {}, self.policy_ledger)
        self._threads = ThreadPoolExecutor(_PUBLISHERS + 3)
        self._stop, self._tasks, self._errors = threading.Event(), [], []
        self.dropped = set()
        """The labels of acknowledged events that a policy has been seen to remove."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()

    def start(self):
        self.join()
        self._stop.clear()
        runs = [self._follow, *(publisher.run for publisher in self._publishers)]
        if self._box.release == OURS:
            runs += [self._policy_publisher.run, self._pager.run]
        self._tasks = [self._threads.submit(run, self._stop) for run in runs]

    def stop(self):
        """A call that is under way goes on, and may reach the node's next life."""
        self._stop.set()

    def join(self):
        self.stop()
        while self._tasks:
            with self._errors_noted():
                self._tasks.pop().result()

    @contextmanager
    def _errors_noted(self):
        """The ledger is checked all the same, since it tells what was lost."""
        try:
            yield
        except TidelogError as error:
            self._errors.append(unexpected(error))

    def _follow(self, stop):
        """Whether it caught up."""
        with suppress(NodeUnavailableError):
            self._subscriber.run(stop)
            return True

    def check(self):
        """The node must be up."""
        self.join()
        history = NodeHistory(self._box.name, self._read(KEPT), [self._subscriber.feed])
        violations = []
        with self._errors_noted():
            wait_for(lambda: self._follow(self._stop), PATIENCE_S)
        with self._errors_noted():
            violations = self._check_policies() if self._box.release == OURS else []
        return [*check(self.ledger, [history]), *violations, *self._errors]

    def _check_policies(self):
        bus, name = self._box.patient_bus, self._box.name
        while self._pager.take_page(bus):
            pass
        latest = {subject: str(event.data) for subject, event in bus.latest(STATE).items()}
        history = PolicyHistory(name, [], self._pager.deliveries, self._read(STATE), latest)
        held = {it.label for it in history.left + self._read(ALARMS) + self._read(LOGS)}
        violations = check_policies(self.policy_ledger, [history]) + [
            Violation(ViolationKind.NOT_REMOVED, name, f"{label} was dropped, and is back")
            for label in sorted(held & self.dropped)
        ]
        acknowledged = (it for it in self.policy_ledger if it.outcome is Outcome.ACKNOWLEDGED)
        self.dropped |= {sent.label for it in acknowledged for sent in it.events} - held
        return violations

    def _read(self, channel):
        while True:
            try:
                return [delivery_of(event) for event in self._box.patient_bus.read(channel)]
            except CursorExpiredError:  # Retention overtook the reading.
                if channel == KEPT:
                    raise


def unexpected(error):
    return Violation(ViolationKind.UNEXPECTED_ERROR, None, f"{error.code}: {error}")
