"""`tidelog read`: events to standard output."""
