"""Another system's messages, and the events that they become."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from ...model.cloudevents import STRUCTURED, data_of, from_json, media_type
from ...model.errors import InvalidEventError
from ...model.event import Event
from ...model.limits import MAX_ATTRIBUTE_LENGTH, MAX_BATCH_BYTES

VIA = "viabridge"
"""The attribute that names the bridge which an event has crossed, so that it does not turn back."""

_DEAD_BYTES = MAX_BATCH_BYTES // 2


class Message(Struct, gc=False):
    topic: str
    payload: bytes
    content_type: str = ""
    attributes: dict[str, str] = {}
    """From its headers or properties, without any prefix."""
    id: str | None = None
    """With `source` and `time`, for a plain message. They are the same at every delivery."""
    source: str | None = None
    time: str | None = None

    def event(self) -> Event:
        """Raises `InvalidEventError` if it claims to be a CloudEvent, and is none."""
        if self.content_type and media_type(self.content_type) == STRUCTURED:
            return from_json(self.payload)
        if "specversion" in self.attributes:
            event = from_json(msgspec.json.encode(self.attributes))
            event.datacontenttype = self.content_type or event.datacontenttype
            event.data = data_of(event.datacontenttype or "", self.payload)
            return event
        if b'"specversion"' in self.payload:  # MQTT 3.1.1 has no content type to say so.
            with suppress(InvalidEventError):
                return from_json(self.payload)
        data = data_of("", self.payload) if self.payload else ""
        kind = self.content_type if self.content_type and isinstance(data, bytes) else None
        return Event(
            data, self.id, self.source, subject=self.topic, time=self.time, datacontenttype=kind
        )

    def unparsed(self) -> Event:
        """An event that no node refuses as a dead letter, whatever the message holds."""
        event = Event(self.payload[:_DEAD_BYTES], self.id, self.source, time=self.time)
        event.subject = self.topic[:MAX_ATTRIBUTE_LENGTH] or None
        if self.attributes:
            headers = msgspec.json.encode(self.attributes).decode()
            event.extensions["headers"] = headers[:MAX_ATTRIBUTE_LENGTH]
        if len(self.payload) > _DEAD_BYTES:
            event.extensions["cutfrom"] = len(self.payload)
        return event
