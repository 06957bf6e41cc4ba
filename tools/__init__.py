"""What commands do beyond one call to a node."""
