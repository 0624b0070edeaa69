"""State on the wire between workers."""
