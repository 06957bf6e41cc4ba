"""`tidelog chaos`: breaks real nodes from outside, then checks that they kept their promises."""

from .run import run_chaos

__all__ = ["run_chaos"]
