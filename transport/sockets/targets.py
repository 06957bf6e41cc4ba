"""Where a node is, and what every kind of connection to one has in common."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from ...model.errors import InvalidConfigError, NodeUnavailableError
from ...model.settings import split_address
from ..directory.keys import KeyPair, parse_key
from ..directory.layout import NodeDirectory

URL_SCHEME = "tidelog://"
TICK_S = 0.1
DIAL_TICK_S = 0.005
LOCAL_DIAL_S = 1.0


@dataclass(frozen=True, slots=True)
class Local:
    directory: NodeDirectory
    name: str = "broker"

    def unreachable(self) -> NodeUnavailableError:
        with suppress(InvalidConfigError):
            if not self.directory.is_locked():
                return self.directory.not_running()
        return NodeUnavailableError(
            f"the {self.name} of the node in {self.directory.path} does not answer. "
            "See `tidelog status`, as the user who runs the node."
        )


@dataclass(frozen=True, slots=True)
class Remote:
    address: str
    server_key: bytes
    keys: KeyPair

    @classmethod
    def parse(cls, url: str, keys: KeyPair) -> Self:
        address, _, key = url.removeprefix(URL_SCHEME).partition("/")
        try:
            split_address(address)
            return cls(address, parse_key(key), keys)
        except ValueError as error:
            raise InvalidConfigError(
                f"url: {error}. A node's URL is {URL_SCHEME}HOST:PORT/NODEKEY."
            ) from None


def for_actors(name: str) -> str:
    """The socket at which the broker or the supervisor listens for the node's own actors."""
    return f"{name}-actors"


Target = Local | Remote


def cannot_open(error: OSError) -> NodeUnavailableError:
    return NodeUnavailableError(
        f"no socket can be opened: {error.strerror}. Raise `ulimit -n`, or do less at once."
    )


class ConnectionLostError(Exception):
    """The connection ended, so no reply will come."""
