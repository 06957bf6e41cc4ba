"""`tidelog sync --via`: backfill through files that someone carries."""

from .visit import sync_via

__all__ = ["sync_via"]
