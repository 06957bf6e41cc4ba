"""How messages travel: over ipc on one machine, and over CURVE between two."""
