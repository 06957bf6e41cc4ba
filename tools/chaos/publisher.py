"""A client that publishes on one node, and enters every answer in the ledger."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from random import Random

from ...client import OutcomeUnknownError, TidelogError
from .channels import KEPT_CHANNELS, LOGS, STATE, alarms_of
from .events import checksum, make_event
from .history import Outcome, Publish, Sent
from .member import Member

_MEAN_PAUSE_S = 0.02
_LARGEST_BATCH = 12
_BATCH_CHANCE = 0.3
_GIVEN_ID_CHANCE = 0.5
_REPLY_CHANCE = 0.3
_REPUBLISH_CHANCE = {Outcome.ACKNOWLEDGED: 0.02, Outcome.REJECTED: 0.5, Outcome.UNKNOWN: 0.7}


class Publisher:
    def __init__(
        self, name: str, member: Member, seed: int, heard: Mapping[str, str], ledger: list[Publish]
    ) -> None:
        """`heard` has, for each channel, the label of the last event from another node."""
        self._name, self._member, self._heard, self._ledger = name, member, heard, ledger
        self._random = Random(f"{seed}/{name}")
        self._serials = itertools.count(1)

    def run(self, stop: threading.Event) -> None:
        """It may be run again, and carries on."""
        for serial in self._serials:
            if stop.wait(self._random.expovariate(1 / _MEAN_PAUSE_S)):
                return
            self._take_turn(serial, stop)

    def _take_turn(self, serial: int, stop: threading.Event) -> None:
        channel, count = self._random.choice(KEPT_CHANNELS), self._count()
        gives_ids = self._chance(_GIVEN_ID_CHANCE)
        ids = [f"{self._name}-{serial}-{n}" if gives_ids else None for n in range(count)]
        answers = self._heard.get(channel) if self._chance(_REPLY_CHANCE) else None
        for attempt in itertools.count(1):
            publish = self._publish(serial, attempt, channel, ids, answers)
            self._ledger.append(publish)
            if stop.is_set() or not self._chance(_REPUBLISH_CHANCE[publish.outcome]):
                return
            ids = [sent.id for sent in publish.events]

    def _publish(
        self,
        serial: int,
        attempt: int,
        channel: str,
        ids: Sequence[str | None],
        answers: str | None,
    ) -> Publish:
        labels = [f"{self._name}/{serial}/try{attempt}/{n}" for n in range(len(ids))]
        events = [make_event(self._random, channel, label, id) for label, id in zip(labels, ids)]
        cursors: Sequence[str | None] = [None] * len(events)
        code: str | None = None
        try:
            receipts = self._member.bus.publish_many(channel, events)
        except OutcomeUnknownError as error:
            outcome, code, ids = Outcome.UNKNOWN, error.code, error.ids
        except TidelogError as error:
            if not error.retryable:
                raise
            outcome, code = Outcome.REJECTED, error.code
        else:
            outcome = Outcome.ACKNOWLEDGED
            ids, cursors = [it.id for it in receipts], [it.cursor for it in receipts]
        subjects = [event.subject if channel == STATE else None for event in events]
        sent = tuple(map(Sent, labels, map(checksum, events), ids, cursors, subjects))
        return Publish(self._member.name, self._name, serial, channel, sent, outcome, code, answers)

    def _count(self) -> int:
        return self._random.randint(2, _LARGEST_BATCH) if self._chance(_BATCH_CHANCE) else 1

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability


class PolicyPublisher(Publisher):
    """For the channels that lose events. It never repeats a publish, since a node may forget the
    ids of events that are gone."""

    def _take_turn(self, serial: int, stop: threading.Event) -> None:
        channel = self._random.choice((alarms_of(self._member.name), STATE, LOGS))
        self._ledger.append(self._publish(serial, 1, channel, [None] * self._count(), None))
