"""`tidelog channel` and `tidelog catalog`: what a node holds, and the rules for it."""
