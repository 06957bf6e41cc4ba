"""What the pytest fixtures are made of: real nodes that start quickly, and links to cut."""
