"""How processes find and talk to each other: messages, sockets, and a node's directory."""
