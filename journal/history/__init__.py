"""Packs: sealed segments as compressed runs, and the index that finds events in them."""
