"""Who a bridge is: its node, its name there, and its name at the other system."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import Self

from ...model.consumers import DEAD_PREFIX, check_consumer_name
from ...transport.directory.keys import ensure_keys
from ...transport.directory.layout import NodeDirectory


@dataclass(frozen=True, slots=True)
class Member:
    directory: NodeDirectory
    name: str
    identity: str
    """Made from the node's key, since nodes that run the same command must not share a session.

    It has 23 letters and digits, which every MQTT broker takes as a client id.
    """

    @classmethod
    def of(cls, directory: NodeDirectory, name: str) -> Self:
        directory.require()
        check_consumer_name(name)
        digest = blake2b(ensure_keys(directory).public + name.encode(), digest_size=8)
        return cls(directory, name, f"tidelog{digest.hexdigest()}")

    @property
    def dead_channel(self) -> str:
        return DEAD_PREFIX + self.name
