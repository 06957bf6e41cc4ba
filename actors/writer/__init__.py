"""The writer: every change to the journal."""
