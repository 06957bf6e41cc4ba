"""Backfill with no connection: the link's side of `sync --via`."""
