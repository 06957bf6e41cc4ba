"""The peer link: every network connection of a node."""
