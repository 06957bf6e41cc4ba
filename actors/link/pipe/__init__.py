"""One connection between two nodes of this release: frames, lanes, credit and budgets."""
