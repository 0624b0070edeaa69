"""Gets state into a slot: from the cache, from a peer's cache, or from a handoff."""
