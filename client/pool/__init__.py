"""`bus.work`: a supervised pool of processes that handle one consumer's events."""
