"""What the broker remembers so that it stores nothing twice."""

import struct
from array import array
from collections import defaultdict, deque
from collections.abc import Collection

from msgspec import Struct

from ...model.batch import Entry
from ...model.errors import TidelogError
from ...model.id_digests import DIGEST_BYTES, seq_at
from ...model.steps import STEP_ITEMS, Steps, parts
from ...transport.messages.internal.reader import IdDigests, LoadIds
from .committed import Committed
from .questions import WRITES
from .tasks import Signal, Tasks, Wait, Work

_DIGESTS_PER_BUCKET = 64
_DIGESTS_PER_PAGE = 1 << 17
_STEP_BYTES = STEP_ITEMS * DIGEST_BYTES
_RETRY_S = 1.0
_RECENT_PUBLISHES = 20_000

_each_digest = struct.Struct(f"{DIGEST_BYTES}s").iter_unpack


class IdWindow:
    """The digests of the last `capacity` events whose ids a caller gave.

    A dict of a million ids takes over 100 MiB. Here the digests lie end to end in short byte
    strings, oldest first, and a lookup is one `find`.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._mask = min(1 << (capacity // _DIGESTS_PER_BUCKET).bit_length(), 1 << 16) - 1
        self._buckets = [bytearray() for _ in range(self._mask + 1)]
        self._order = array("H")
        """A ring of the bucket that each digest went to, which tells whose turn it is to go."""
        self._oldest = 0
        self._unfiled: deque[bytes] = deque()

    def find(self, prefix: bytes) -> int | None:
        """The sequence number of the oldest digest that starts with `prefix`. `file` first."""
        bucket = self._buckets[(prefix[0] | prefix[1] << 8) & self._mask]
        at = bucket.find(prefix)
        return None if at < 0 else seq_at(bucket, at)

    def has_passed(self, seq: int) -> bool:
        """Whether every digest up to `seq` has been pushed out."""
        if len(self._order) < self._capacity:
            return False
        return not self._order or seq < seq_at(self._buckets[self._order[self._oldest]], 0)

    def add(self, digests: bytes) -> None:
        for at in range(0, len(digests) if self._capacity else 0, _STEP_BYTES):
            self._unfiled.append(digests[at : at + _STEP_BYTES])

    @property
    def is_filed(self) -> bool:
        return not self._unfiled

    def file(self) -> Steps[None]:
        """Puts away what was added, which a commit has no time for."""
        buckets, order, mask = self._buckets, self._order, self._mask
        while self._unfiled:
            digests = self._unfiled.popleft()
            for at in range(0, len(digests), DIGEST_BYTES):
                number = (digests[at] | digests[at + 1] << 8) & mask
                buckets[number] += digests[at : at + DIGEST_BYTES]
                if len(order) < self._capacity:
                    order.append(number)
                else:
                    del buckets[order[self._oldest]][:DIGEST_BYTES]
                    order[self._oldest] = number
                    self._oldest = (self._oldest + 1) % self._capacity
            yield

    def add_older(self, digests: bytes) -> Steps[None]:
        """Fills a new window from the newest digest back, up to its capacity."""
        mask, numbers = self._mask, array("H")
        older = defaultdict[int, bytearray](bytearray)
        for at in range(0, len(digests), _STEP_BYTES):
            for (digest,) in _each_digest(digests[at : at + _STEP_BYTES]):
                numbers.append(number := (digest[0] | digest[1] << 8) & mask)
                older[number] += digest
            yield
        for part in parts(list(older)):
            for number in part:
                self._buckets[number][:0] = older.pop(number)
            yield
        self._order[:0] = numbers


class GivenIds:
    """A new broker loads the window from the journal. Until then no given id can be judged."""

    def __init__(self, capacity: int, committed: Committed, tasks: Tasks) -> None:
        self.capacity, self.window = capacity, IdWindow(capacity)
        self._committed, self._clock = committed, tasks.clock
        kept = committed.state.id_digest_bytes - committed.retention.removed.id_digest_bytes
        self.unloaded = min(capacity, kept // DIGEST_BYTES)
        self._loaded = Signal(tasks, "the ids that it remembers to be loaded")
        if self.unloaded:
            tasks.start("load ids", self._load(committed.state.head))

    def wait_until_loaded(self) -> Work[None]:
        if self.unloaded:
            yield from self._loaded.wait()

    def _load(self, until: int) -> Work[None]:
        while self.unloaded:
            query = LoadIds(min(self.unloaded, _DIGESTS_PER_PAGE), until)
            try:
                digests = (yield from self._committed.read(query, IdDigests, WRITES)).digests
            except TidelogError:
                yield Wait("another try", self._clock() + _RETRY_S)
                continue
            yield from self.window.add_older(digests)
            until = seq_at(digests, 0) - 1
            self.unloaded = self.unloaded - len(digests) // DIGEST_BYTES if digests else 0
        self._loaded.give()


class Token(Struct, frozen=True, gc=False):
    """A client chooses its tokens, and others can guess them. So one counts only for its own
    key and channel."""

    key: str
    channel: str
    text: str


class RecentPublishes:
    """Every local publish that was stored after `reach`, by its token."""

    def __init__(self, reach: int) -> None:
        self.reach = reach
        self.superseded: dict[Token, Token] = {}
        """Tokens whose generated ids were given again, and the token of the publish that did."""
        self._stored: dict[Token, tuple[int, dict[int, int] | None]] = {}
        self._order: deque[tuple[Token, int, Collection[Token], int]] = deque()
        self._weight = 0

    def find(self, token: Token) -> tuple[int, dict[int, int] | None] | None:
        """The entry's `seq` and `left_out`."""
        return self._stored.get(token)

    def add(self, token: Token, entry: Entry, earlier_tokens: Collection[Token]) -> None:
        weight = 1 + len(token.text) // 256 + len(entry.left_out) + len(earlier_tokens)
        self._stored[token] = entry.seq, entry.left_out or None
        self._order.append((token, entry.seq + entry.batch.count - 1, earlier_tokens, weight))
        for earlier in earlier_tokens:
            self.superseded[earlier] = token
        self._weight += weight
        while self._weight > _RECENT_PUBLISHES:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        token, self.reach, earlier_tokens, weight = self._order.popleft()
        del self._stored[token]
        for earlier in earlier_tokens:
            if self.superseded[earlier] == token:
                del self.superseded[earlier]
        self._weight -= weight
