"""A bound on what the kernel keeps for a connection whose other end does not read."""

import socket

# Python built against old headers, as conda-forge's is, lacks the name. This is Linux's number.
_TCP_NOTSENT_LOWAT: int = getattr(socket, "TCP_NOTSENT_LOWAT", 25)


def limit_unsent(listener: socket.socket, most_bytes: int) -> None:
    """The connections that it accepts inherit the limit."""
    listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, most_bytes)
