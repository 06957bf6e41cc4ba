"""How processes find and talk to each other: sockets, messages, keys and grants."""
