"""Segments: the one that is being written, and those that are sealed and not packed yet."""
