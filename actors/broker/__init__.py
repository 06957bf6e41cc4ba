"""The broker: the one process that every request passes through.

Its loop keeps promise P2, so no step on it may take long, whatever the request and however large
the node. A message is handled at once if that is cheap. Anything else becomes a task (`tasks.py`),
which runs a slice at a time between messages, and whose waits have names and deadlines.

A write goes from `publishing`, `backfill`, `consumers` or `catalog` through `queue` and `draft` to
`write_path`. A read is answered by `delivery`: from the `window`, through the reader, or by
`waiters` when its events commit.
"""
