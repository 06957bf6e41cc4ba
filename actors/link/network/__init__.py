"""The sockets of the peer link, and the bounds on what they hold."""
