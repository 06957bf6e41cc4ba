"""Host names become numbers here: ZeroMQ would try only one, and stall every socket meanwhile."""

import encodings.idna  # noqa: F401  Loaded while descriptors are short, it would be lost for good.
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from ...model.settings import join_address, split_address

T = TypeVar("T")

_PROBE_S = 5.0
_SIGNATURE = b"\xff"


def resolve(address: str) -> list[str]:
    """The numeric addresses of `HOST:PORT`, IPv4 first. This can block, or raise `OSError`."""
    host, port = split_address(address)
    try:
        found = socket.getaddrinfo(
            "0.0.0.0" if host == "*" else host, port, type=socket.SOCK_STREAM
        )
    except UnicodeError:
        raise OSError(0, "not a host name") from None
    return [join_address(str(info[4][0]), port) for info in sorted(found, key=lambda i: i[0])]


def is_node(address: str) -> bool:
    """Whether ZeroMQ answers there. To ZeroMQ, a relay that hangs up looks like a wrong key."""
    with suppress(OSError), socket.create_connection(split_address(address), _PROBE_S) as probe:
        return probe.recv(1) == _SIGNATURE
    return False


def start_resolving(address: str) -> Future[list[str]]:
    return _start(resolve, address)


def start_probing(address: str) -> Future[bool]:
    return _start(is_node, address)


def _start(look: Callable[[str], T], address: str) -> Future[T]:
    """On a thread that no one has to wait for, not even at exit."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(look(address))
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=work, name=look.__name__, daemon=True).start()
    return future
