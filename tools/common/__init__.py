"""What all commands share: reaching a node or its files, and writing to a terminal or a pipe."""
