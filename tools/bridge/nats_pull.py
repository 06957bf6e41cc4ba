"""A durable pull consumer of one stream.

JetStream sends newer messages while it waits to redeliver older ones. So whenever a delivery may
have been missed, nothing is handed out until all that is unacknowledged is in hand.

A plain message's id comes from its place in its stream, so the node drops a redelivery.
"""

from contextlib import suppress
from hashlib import blake2b
from urllib.parse import unquote

import msgspec
import nats.errors
import nats.js.errors
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig

from ...model.errors import InvalidConfigError
from ...model.limits import MIB
from ...model.units import format_time
from .member import Member
from .messages import VIA, Message
from .nats_client import PATIENCE_S, NatsClient
from .system import OutageError

VIA_HEADER = "Tidelog-Bridge"

_MOST_IN_HAND = 200
_MOST_BYTES = 32 * MIB
"""Of one pull. By default a server hangs up on a client for which 64 MiB wait."""
_TOO_MANY = "Exceeded MaxRequestBatch"


class Puller:
    def __init__(self, client: NatsClient, member: Member, stream: str, filter: str) -> None:
        digest = blake2b(f"{member.identity} {filter}".encode(), digest_size=8).hexdigest()
        self._client, self._stream, self._filter = client, stream, filter
        self._name = f"{member.name.replace('.', '_')[:15]}-{digest}"
        self._most_pulled = max(1, _MOST_BYTES // client.nats.max_payload)
        self._inbox = client.nats.new_inbox()
        self._in_hand: dict[int, Msg] = {}
        """By their sequence in the stream."""
        self._pulls = self._deliveries = self.backlog = 0
        self._is_in_step = True

    async def open(self) -> None:
        try:
            await self._client.jetstream.consumer_info(self._stream, self._name)
        except nats.js.errors.NotFoundError:
            await self._create()
        self._arrivals = await self._client.nats.subscribe(
            f"{self._inbox}.*", pending_bytes_limit=0
        )

    async def _create(self) -> None:
        config = ConsumerConfig(
            durable_name=self._name,
            filter_subject=self._filter,
            ack_policy=AckPolicy.EXPLICIT,
            ack_wait=PATIENCE_S,
            max_ack_pending=_MOST_IN_HAND,
        )
        try:
            await self._client.jetstream.add_consumer(self._stream, config)
        except nats.js.errors.BadRequestError as error:
            raise InvalidConfigError(
                f"the stream {self._stream} refuses a consumer of {self._filter}: "
                f"{error.description}."
            ) from None

    async def receive(self) -> list[Message]:
        missing = 0
        with self._client.translating():
            while not self._is_ready:
                await self._pull(max(1, missing), PATIENCE_S if self._is_in_step else 1.0)
                await self._top_up()
                if not self._is_ready:  # This also finds a deleted consumer.
                    info = await self._client.jetstream.consumer_info(self._stream, self._name)
                    missing = (info.num_ack_pending or 0) - len(self._in_hand)
                    self._is_in_step = missing <= 0
        return [_message(self._in_hand[seq]) for seq in sorted(self._in_hand)]

    async def acknowledge(self) -> None:
        with self._client.translating():
            for message in self._in_hand.values():
                await message.ack()
        self._in_hand = {}

    @property
    def _is_ready(self) -> bool:
        return self._is_in_step and bool(self._in_hand)

    async def _top_up(self) -> None:
        had = 0
        while self._is_in_step and self.backlog and had < len(self._in_hand) < _MOST_IN_HAND:
            if sum(len(own.data) for own in self._in_hand.values()) >= _MOST_BYTES:
                return
            had = len(self._in_hand)
            await self._pull(min(self.backlog, _MOST_IN_HAND - had), 0.5)

    async def _pull(self, count: int, wait_s: float) -> None:
        """nats-py's `fetch` takes any message with a header `Status` for the server's own."""
        self._pulls += 1
        count, reply = min(count, self._most_pulled), f"{self._inbox}.{self._pulls}"
        await self._client.nats.publish(
            f"{self._client.api}.CONSUMER.MSG.NEXT.{self._stream}.{self._name}",
            msgspec.json.encode({"batch": count, "expires": int(wait_s * 1e9)}),
            reply,
        )
        with suppress(TimeoutError):
            while count:
                message = await self._arrivals.next_msg(wait_s + 1)
                if message.reply:
                    self._take(message)
                    count -= 1
                elif message.subject == reply:
                    self._on_status(message, count)
                    return

    def _take(self, message: Msg) -> None:
        about = message.metadata
        self._is_in_step &= about.sequence.consumer == self._deliveries + 1
        self._deliveries, self.backlog = about.sequence.consumer, about.num_pending
        self._in_hand[about.sequence.stream] = message

    def _on_status(self, message: Msg, count: int) -> None:
        status = message.headers or {}
        if status.get("Description", "").startswith(_TOO_MANY):
            self._most_pulled = max(1, count // 2)
        elif status.get("Status") == "503":
            raise nats.errors.NoRespondersError
        elif status.get("Status") != "408":  # The pull has expired.
            raise OutageError(status.get("Description", "a pull was refused").lower())


def _message(message: Msg) -> Message:
    """A stream that is made anew repeats its sequence numbers, and not their times."""
    about = message.metadata
    headers = {name.lower(): value for name, value in (message.headers or {}).items()}
    attributes = {name[3:]: unquote(own) for name, own in headers.items() if name[:3] == "ce-"}
    if via := headers.get(VIA_HEADER.lower()):
        attributes[VIA] = via
    stored_at = about.timestamp.timestamp()
    return Message(
        message.subject,
        message.data,
        headers.get("content-type") or attributes.pop("datacontenttype", ""),
        attributes,
        f"{about.sequence.stream}-{round(stored_at * 1e6)}",
        f"nats/{about.stream}",
        format_time(stored_at),
    )
