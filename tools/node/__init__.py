"""Looking after one node: its status, settings, audit and journal."""
