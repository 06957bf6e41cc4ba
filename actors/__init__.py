"""The processes of a node. Each is a thin shell around an I/O-free state machine."""
