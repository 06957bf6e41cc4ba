"""`tidelog peer`, `invite`, `join` and `sync`."""
