"""Host names become numbers here: ZeroMQ would try only one, and stall every socket meanwhile."""

import encodings.idna  # noqa: F401  Loaded while descriptors are short, it would be lost for good.
import socket
import threading
from concurrent.futures import Future

from ...model.settings import join_address, split_address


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


def start_resolving(address: str) -> Future[list[str]]:
    """`resolve`, on a thread that no one has to wait for, not even at exit."""
    future: Future[list[str]] = Future()

    def work() -> None:
        try:
            future.set_result(resolve(address))
        except OSError as error:
            future.set_exception(error)

    threading.Thread(target=work, name="resolve", daemon=True).start()
    return future
