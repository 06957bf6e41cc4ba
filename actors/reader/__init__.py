"""The reader: every query of the journal, and the slow half of its upkeep."""
