"""Counts what crosses to and from one peer, and holds it against the link's budgets.

A budget's period is cut into slots, and a slot's bytes count until a whole period after its end.
So no stretch of that length has more than the budget, which a bucket that refills would allow.

Slots are numbered by the link's own clock. It runs with this machine's uptime, and when the two
sides meet, the one that is behind catches up. No wall clock plays a part.
"""

from collections import Counter
from collections.abc import Sequence

from ....journal.clock import Uptime
from ....model.limits import MAX_NUMBER
from ....model.peer_record import MeterState, Spending
from ....model.terms import Budget

HANDSHAKE_BYTES = 1050
"""Each way, for TCP, CURVE and the greeting."""

SHARE = 0.4
"""Of what is left, one side may have this much in flight. So may the other."""

SAVE_CLOCK_S = 60.0
"""The link's clock is worth journalling once in a slot, and no more often than this."""

_SLOTS = 30
_LONG_S = 60.0
_OLDEST_LINK_S = 1e10
_CURVE_BYTES, _HEADER_BYTES, _PACKET_BYTES = 35, 52, 1400
_FRAMES_PER_BUDGET, _FRAME_BYTES = 10, 2000
_UNSAVED_SHARE, _WORTH_SAVING_S = 1 / 64, 10.0


def cost(size: int) -> int:
    """An estimate of a frame's IP bytes, with TCP's acknowledgement of every second packet."""
    packets = -(-(size + _CURVE_BYTES) // _PACKET_BYTES)
    return size + _CURVE_BYTES + _HEADER_BYTES * (packets + -(-packets // 2))


class Meter:
    def __init__(self, uptime: Uptime) -> None:
        self._uptime, self._offset_s = uptime, -uptime.seconds()
        self.sent = self.received = 0
        self.budgets: Sequence[Budget] = ()
        self._slots: dict[float, Counter[int]] = {}
        """For each period."""

    def _clock(self) -> float:
        return self._uptime.seconds() + self._offset_s

    def set_budgets(self, budgets: Sequence[Budget]) -> None:
        self.budgets = budgets
        self._slots = {b.period_s: self._slots.get(b.period_s, Counter()) for b in budgets}

    def count(self, sent: int = 0, received: int = 0) -> None:
        self.sent, self.received = self.sent + sent, self.received + received
        for period_s, slots in self._slots.items():
            slots[self._forget(period_s)] += sent + received

    def _forget(self, period_s: float) -> int:
        """Drops the slots that no longer count, and returns the present one's number."""
        slots, present = self._slots[period_s], int(self._clock() * _SLOTS / period_s)
        for number in [number for number in slots if not 0 <= present - number <= _SLOTS]:
            del slots[number]
        return present

    def _left_of(self, budget: Budget) -> int:
        self._forget(budget.period_s)
        return max(0, budget.size - self._slots[budget.period_s].total())

    def left(self) -> int | None:
        return min(map(self._left_of, self.budgets), default=None)

    def lasting(self) -> int | None:
        """Like `left`, of the budgets that take long to refill."""
        return min((self._left_of(b) for b in self.budgets if b.period_s >= _LONG_S), default=None)

    def least_frame(self) -> int:
        """Rather than send a smaller one, which would be mostly headers, wait for a refill."""
        return min([_FRAME_BYTES, *(b.size // _FRAMES_PER_BUDGET for b in self.budgets)])

    def spent(self) -> Budget | None:
        """The longest of the budgets that have no room for a frame."""
        least = (cost(self.least_frame()) + cost(0) + 8) / SHARE
        spent = [b for b in self.budgets if self._left_of(b) < least]
        return max(spent, key=lambda budget: budget.period_s, default=None)

    def refill_s(self) -> float:
        """How long until the tightest budget gets anything back."""
        budget = self.spent() or min(self.budgets, key=self._left_of)
        oldest = min(self._slots[budget.period_s], default=self._forget(budget.period_s))
        return max((oldest + _SLOTS + 1) * budget.period_s / _SLOTS - self._clock(), 0.001)

    # Restarts, and the other side

    def spending(self) -> Spending:
        slots = [(period_s, *slot) for period_s, own in self._slots.items() for slot in own.items()]
        return Spending(self._clock(), tuple(slots))

    def meet(self, theirs: Spending) -> None:
        """Counting on from numbers that no link can reach would leave a record beyond reading."""
        sizes = (size for _, _, size in theirs.slots)
        if theirs.clock_s <= _OLDEST_LINK_S and max(sizes, default=0) <= MAX_NUMBER // 2:
            self._merge(theirs)

    def _merge(self, spending: Spending) -> None:
        """Both sides count the same bytes, so whichever has more of a slot has forgotten less."""
        self._offset_s += max(0.0, spending.clock_s - self._clock())
        for period_s, number, size in spending.slots:
            if (slots := self._slots.get(period_s)) is not None:
                slots[number] = max(slots[number], size)

    def state(self) -> MeterState:
        uptime = self._uptime
        return MeterState(self.sent, self.received, self.spending(), uptime.boot, uptime.seconds())

    def restore(self, state: MeterState) -> None:
        self.sent, self.received = self.sent + state.sent, self.received + state.received
        self._merge(state.spending)
        if state.boot == self._uptime.boot:
            self._merge(Spending(state.spending.clock_s + self._uptime.seconds() - state.uptime_s))

    def has_much_since(self, saved: MeterState) -> bool:
        """Whether a budget would miss what a crash of both sides would now forget."""
        unsaved = self.sent + self.received - saved.sent - saved.received
        passed_s = self._clock() - saved.spending.clock_s if saved.spending.slots else 0
        return any(
            unsaved > budget.size * _UNSAVED_SHARE
            or passed_s >= max(budget.period_s / _SLOTS, SAVE_CLOCK_S)
            for budget in self.budgets
            if budget.period_s >= _WORTH_SAVING_S
        )
