"""What the broker remembers so that it stores nothing twice."""

from array import array
from collections import deque
from collections.abc import Collection

from ...model.batch import Entry
from ...model.id_digests import DIGEST_BYTES, seq_at

_DIGESTS_PER_BUCKET = 64
_RECENT_PUBLISHES = 20_000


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

    def find(self, prefix: bytes) -> int | None:
        """The sequence number of the oldest digest that starts with `prefix`."""
        bucket = self._buckets[(prefix[0] | prefix[1] << 8) & self._mask]
        at = bucket.find(prefix)
        return None if at < 0 else seq_at(bucket, at)

    def add(self, digests: bytes) -> None:
        buckets, order, mask = self._buckets, self._order, self._mask
        for at in range(0, len(digests) if self._capacity else 0, DIGEST_BYTES):
            number = (digests[at] | digests[at + 1] << 8) & mask
            buckets[number] += digests[at : at + DIGEST_BYTES]
            if len(order) < self._capacity:
                order.append(number)
            else:
                del buckets[order[self._oldest]][:DIGEST_BYTES]
                order[self._oldest] = number
                self._oldest = (self._oldest + 1) % self._capacity


class RecentPublishes:
    """Every local publish that was stored after `reach`, by its token."""

    def __init__(self, reach: int) -> None:
        self.reach = reach
        self.superseded: dict[str, str] = {}
        """Tokens whose generated ids were given again, and the token of the publish that did."""
        self._stored: dict[str, tuple[int, dict[int, int] | None]] = {}
        self._order: deque[tuple[str, int, Collection[str]]] = deque()
        self._weight = 0

    def find(self, token: str) -> tuple[int, dict[int, int] | None] | None:
        """The entry's `seq` and `left_out`."""
        return self._stored.get(token)

    def add(self, token: str, entry: Entry, earlier_tokens: Collection[str]) -> None:
        self._stored[token] = entry.seq, entry.left_out or None
        self._order.append((token, entry.seq + entry.batch.count - 1, earlier_tokens))
        for earlier in earlier_tokens:
            self.superseded[earlier] = token
        self._weight += 1 + len(entry.left_out) + len(earlier_tokens)
        while self._weight > _RECENT_PUBLISHES:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        token, self.reach, earlier_tokens = self._order.popleft()
        _, left_out = self._stored.pop(token)
        for earlier in earlier_tokens:
            if self.superseded[earlier] == token:
                del self.superseded[earlier]
        self._weight -= 1 + len(left_out or ()) + len(earlier_tokens)
