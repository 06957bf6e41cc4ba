"""The processes of a node. Each is a thin shell around an I/O-free state machine.

Each has a folder. The modules beside those are shared.
"""
