"""What goes, and when: by the limits of the node, by `trim`, and by the policies of channels."""
