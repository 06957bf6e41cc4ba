"""What commands share: reaching a node or its files, writing to a terminal, relaying a link."""
