"""A node's directory: its files and locks, its keys and settings, and how a node starts in it."""
