"""What processes say to each other, and the envelope that it travels in. No I/O."""
