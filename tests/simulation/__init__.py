"""The real state machines and journal code, over a simulated clock, disk and sockets.

Everything follows from a seed, so a failure can be replayed: `python -m simulation 1 --first SEED`.
"""
