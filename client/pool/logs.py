"""Where a pool says what goes wrong."""

import logging

log = logging.getLogger("tidelog")


def log_to_stderr(consumer: str) -> None:
    """For a process of our own. The root logger is left to the handler's code."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{consumer}: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
